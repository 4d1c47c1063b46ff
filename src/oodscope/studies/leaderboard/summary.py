"""The leaderboard as a report. Its first section is the comparison of `auto` with the peer."""

import math
from collections.abc import Iterator, Mapping
from statistics import fmean

from oodscope.guard.findings import VERDICTS
from oodscope.report.page import Section
from oodscope.report.tables import Table, percent, with_interval
from oodscope.storage import Json
from oodscope.studies.leaderboard.contest import AUTO
from oodscope.studies.leaderboard.settings import SETTINGS
from oodscope.studies.leaderboard.standing import Standing
from oodscope.studies.report import Report

Standings = Mapping[str, Standing]
SUMMARY = (
    "AUROC in percent, as a mean over each setting's novel sets, with any shifted sets counted as in-distribution. "
    "Intervals are DeLong's, at 95%, and cover the test rows but not the training. Names in lower case are "
    "oodscope's, and the others pytorch-ood's."
)


def summarise(standings: Standings) -> Report:
    comparisons = _comparisons(standings)
    overview = [*([_comparison_table(comparisons)] if comparisons else []), _best_table(standings)]
    sections = [Section("Summary", overview), Section("Every detector", [_detector_table(standings)])]
    sections += [
        Section(_marked(name), list(_setting_tables(name, each)), note=SETTINGS[name].about)
        for name, each in standings.items()
    ]
    results = {
        name: {
            "held_out": SETTINGS[name].held_out,
            "rows": {test: len(scores) for test, scores in next(iter(each.run.scores.values()), {}).items()},
            "accuracy": each.run.accuracy,
            "verdicts": each.run.verdicts,
            "left_out": each.left_out,
            "detectors": {detector: each.figures(detector) for detector in each.auroc},
        }
        for name, each in standings.items()
    }
    return Report("Leaderboard", SUMMARY, sections, figures={"auto_against_peer": comparisons, "results": results})


def _comparisons(standings: Standings) -> dict[str, Json]:
    both = {name: each for name, each in standings.items() if AUTO in each.auroc and each.peers}
    groups = {
        "all": both,
        "development": {name: each for name, each in both.items() if not SETTINGS[name].held_out},
        "held out": {name: each for name, each in both.items() if SETTINGS[name].held_out},
    }
    return {group: _comparison(members) for group, members in groups.items() if members}


def _comparison(standings: Standings) -> Json:
    ours = {name: each.auroc[AUTO] for name, each in standings.items()}
    theirs = {name: max(each.auroc[peer] for peer in each.peers) for name, each in standings.items()}
    worst = min(standings, key=lambda name: ours[name] - theirs[name])
    auto, peer = fmean(ours.values()), fmean(theirs.values())
    return {
        "settings": len(standings),
        "auto": auto,
        "peers_best": peer,
        "error_ratio": (1 - auto) / (1 - peer) if peer < 1 else math.nan,
        "worst_lead": ours[worst] - theirs[worst],
        "worst_setting": worst,
    }


def _comparison_table(comparisons: Mapping[str, Json]) -> Table:
    rows = [
        (
            f"{group} ({each['settings']})",
            percent(each["auto"]),
            percent(each["peers_best"]),
            f"{each['error_ratio']:.2f}",
            f"{percent(each['worst_lead'])} ({each['worst_setting']})",
        )
        for group, each in comparisons.items()
    ]
    note = "The peer's best is picked for each setting, on the reported rows. The error is 100 − mean AUROC."
    columns = ("Settings", "auto", "Peer's best", "Error ratio", "Worst lead")
    return Table("Mean AUROC of auto, and of pytorch-ood with hindsight", columns, rows, note)


def _best_table(standings: Standings) -> Table:
    rows = []
    for name, each in standings.items():
        peer = each.best(each.peers)
        own = each.best([detector for detector in each.auroc if detector not in (AUTO, *each.peers)])
        lead = with_interval(*each.lead(AUTO, peer)) if peer and AUTO in each.auroc else "–"
        best = [f"{detector} {_figure(each, detector)}" if detector else "–" for detector in (peer, own)]
        rows.append((_marked(name), _figure(each, AUTO), best[0], lead, best[1]))
    columns = ("Setting", "auto", "Peer's best", "Lead of auto", "Our best other detector")
    return Table("AUROC in each setting", columns, rows, "Both bests are picked with hindsight.")


def _detector_table(standings: Standings) -> Table:
    names = dict.fromkeys(detector for each in standings.values() for detector in each.auroc)
    figures = {name: [each.auroc.get(name, math.nan) for each in standings.values()] for name in names}
    means = {name: fmean(each) for name, each in figures.items()}
    order = sorted(names, key=lambda name: (1, 0) if math.isnan(means[name]) else (0, -means[name]))
    rows = [(name, *map(percent, (means[name], *figures[name]))) for name in order]
    note = "A detector that is left out of a setting has no mean."
    return Table("AUROC of every detector", ("Detector", "Mean", *map(_marked, standings)), rows, note)


def _setting_tables(name: str, standing: Standing) -> Iterator[Table]:
    run, rows = standing.run, []
    for detector in sorted(standing.auroc, key=standing.auroc.__getitem__, reverse=True):
        protocols = run.protocols(detector)
        means = protocols.get("full-spectrum", protocols["classic"]).means
        groups = [means.get(group, {}).get("auroc", math.nan) for group in ("near", "far")]
        others = [*groups, protocols["classic"].means["all"]["auroc"], means["all"]["fpr95_id_positive"]]
        rows.append((detector, _figure(standing, detector), *map(percent, others)))
    accuracy = ", ".join(f"{test} {percent(share)}" for test, share in run.accuracy.items())
    note = f"Classic leaves the shifted sets out. FPR95 is ID positive. Accuracy: {accuracy}."
    yield Table(name, ("Detector", "AUROC", "Near", "Far", "Classic", "FPR95"), rows, note)
    if run.verdicts:
        shares = [(test, *(percent(each[verdict]) for verdict in VERDICTS[:3])) for test, each in run.verdicts.items()]
        yield Table(f"{name}: the default guard's verdicts", ("Set", *VERDICTS[:3]), shares, "In percent.")
    by_reason: dict[str, list[str]] = {}
    for detector, reason in standing.left_out.items():
        by_reason.setdefault(reason, []).append(detector)
    if by_reason:
        reasons = [(", ".join(detectors), reason) for reason, detectors in by_reason.items()]
        yield Table(f"{name}: left out", ("Detectors", "Why"), reasons, text_columns=2)


def _figure(standing: Standing, detector: str) -> str:
    return with_interval(standing.auroc[detector], standing.interval(detector)) if detector in standing.auroc else "–"


def _marked(setting: str) -> str:
    return setting + (" (held out)" if SETTINGS[setting].held_out else "")
