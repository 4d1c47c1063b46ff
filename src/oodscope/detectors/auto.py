"""`auto`: scores that fail in different ways, weighed for one model without real outliers."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple, cast

import torch
from torch import Tensor

from oodscope import storage
from oodscope.arrays import full_precision
from oodscope.detectors import _signals
from oodscope.detectors._allowance import allowed, fit_allowance
from oodscope.detectors.base import Detector, Negatives, Supplied, fitted, separation
from oodscope.features import Features, Needs
from oodscope.models.layers import Layers
from oodscope.report.tables import Table
from oodscope.stats.probe import fit_probe
from oodscope.stats.summary import Request, SampleOf, Summary
from oodscope.stats.weighing import Weighing, centres_and_spreads

SCALING_ROWS = 1000
LOGGED = ("mahalanobis", "mahalanobis++")  # squared distances, whose long tails would drown the other signals
WRONG_WAY = 0.45  # an AUROC below this drops a signal
TRUST_IN_SYNTHETIC = 0.35
MOST_TRUST, ROWS_FOR_HALF_TRUST = 0.9, 30
RESTYLED_KEPT, SHIFTED_KEPT, OUTLIERS_MISSED = 0.99, 0.9, 0.35  # the shares that bound the allowance


class Examples(NamedTuple):
    features: Features
    sources: Tensor | None = None
    """For changed copies, the ordinary row that each was made from; None for the user's own examples."""


class Auto(Detector, name="auto", needs=Needs.LOGITS | Needs.EMBEDDING):
    """Neighbour, Mahalanobis and logit scores across layers, weighed for this model; `explain()` says how."""

    negatives: ClassVar[Negatives] = "optional"

    # One entry for each signal: first the members, and then the probes.
    centres: Tensor = fitted()
    spreads: Tensor = fitted()
    weights: Tensor = fitted()
    floors: Tensor = fitted()
    separations: Tensor = fitted()
    """The AUROC on the last outliers rehearsed; empty if there were none."""

    places: Tensor = fitted()
    """For each member, which of `Features.levels` is its embedding, or −1 if it reads the features as they are."""
    log_offsets: Tensor = fitted()
    """For each member, 0 if its score is used as it is, or else what is added before taking the logarithm."""
    probes: Tensor = fitted()
    allowance: Tensor = fitted()
    """If this is not empty, a style detector follows the members."""

    def needs_of(self, available: Needs) -> Needs:
        return (self.needs | Needs.LAYERS) & available if self.needs & available else self.needs

    def layers_wanted(self) -> Layers:
        return "stages"

    @property
    def tunes_without_negatives(self) -> bool:
        return True

    def requests(self, available: Needs) -> list[Request]:
        return _signals.requests(available)

    def _fit(self, summary: Summary) -> None:
        signals, levels = _signals.fitted_signals(summary), list(summary.example.levels)
        sample = summary.samples[SampleOf()]
        sample, like = sample[:: max(1, len(sample) // SCALING_ROWS)], sample.main
        self.members = [each.detector for each in signals]
        self._prior = like.new_tensor([each.weight for each in signals])
        self.floors = like.new_tensor([each.floor for each in signals])
        self.places = like.new_tensor([-1 if each.level is None else levels.index(each.level) for each in signals])
        self.log_offsets = like.new_tensor([1.0 if each.name in LOGGED else 0.0 for each in self.members])
        self._derive()
        self.rehearse(sample)

    def _derive(self) -> None:
        self._plan = list(zip(map(int, self.places.tolist()), self.log_offsets.tolist(), strict=True))

    def tune(self, ordinary: Features, negatives: Features | None = None) -> None:
        self.rehearse(ordinary, outliers=[] if negatives is None else [Examples(negatives)])

    @torch.no_grad()
    @full_precision()
    def rehearse(
        self,
        ordinary: Features,
        shifted: Sequence[Examples] = (),
        outliers: Sequence[Examples] = (),
        style: Detector | None = None,
    ) -> None:
        """Scale the signals on the rows to accept, and weigh them against each set of outliers in turn.

        With `style`, a fitted style detector, inputs as unusual in style as the `shifted` ones get an allowance.
        """
        count, like = len(self._plan), self.places
        self.members, self.floors = self.members[:count], self.floors[:count]
        self.allowance = self.separations = like.new_zeros(0)
        sets = [Examples(ordinary), *shifted, *outliers]
        features = [self._readable_at(each.features, like) for each in sets]
        tables = [torch.stack(self._member_scores(cast(Supplied, each)), dim=1) for each in features]
        accepted = 1 + len(shifted)
        weights = getattr(self, "_prior", self.weights)[:count].to(like)
        weights = weights / weights[self.floors < 0].sum()
        probes = []
        for index in range(accepted, len(sets) if features[0].embedding is not None else 0):
            probe, tables = _with_probe(sets, features, tables, [*range(accepted), index])
            probes.append(probe)
        self.probes = torch.stack(probes, dim=1).to(like) if probes else like.new_zeros(0, 0)
        self.floors = torch.cat([self.floors, like.new_full((len(probes),), _signals.FLOOR)])
        self.weights = torch.cat([weights, like.new_zeros(len(probes))])
        self.centres, self.spreads = (part.to(like) for part in centres_and_spreads(torch.cat(tables[:accepted])))
        standard = [self._standard(table) for table in tables]
        for examples, rows in zip(outliers, standard[accepted:], strict=True):
            self._weigh(torch.cat(standard[:accepted]), rows, synthetic=examples.sources is not None)
        if style is not None and shifted:
            self._allow(sets, [rows @ self.weights for rows in standard], accepted, style)

    @staticmethod
    def _readable_at(features: Features, like: Tensor) -> Features:
        return features.with_labels(None).to(like.device, like.dtype)

    def _weigh(self, accepted: Tensor, outliers: Tensor, synthetic: bool) -> None:
        """Move the weights towards a logistic regression's, as far as these outliers can be trusted."""
        self.separations = accepted.new_tensor([separation(*pair) for pair in zip(accepted.T, outliers.T, strict=True)])
        trust = TRUST_IN_SYNTHETIC if synthetic else MOST_TRUST * len(outliers) / (len(outliers) + ROWS_FOR_HALF_TRUST)
        usual = self.floors < 0
        learnt = torch.zeros_like(self.weights)
        learnt[usual] = Weighing.against(accepted[:, usual], outliers[:, usual], signed=False).weights.to(learnt)
        kept = self.weights * (self.separations >= WRONG_WAY)
        blend = (1 - trust) * kept + trust * learnt / learnt.sum()
        self.weights = (blend / blend.sum(dtype=blend.dtype).sub(blend[~usual].sum())).where(usual, self.weights)

    def _allow(self, sets: list[Examples], scores: list[Tensor], accepted: int, style: Detector) -> None:
        """Restyled inputs should pass, but synthetic ones only while most outliers are still rejected."""
        rejected = [rows.quantile(OUTLIERS_MISSED) for rows in scores[accepted:]]
        limits = [
            rows.quantile(SHIFTED_KEPT) if each.sources is None else min([rows.quantile(RESTYLED_KEPT), *rejected])
            for each, rows in zip(sets[1:accepted], scores[1:], strict=False)
        ]
        styles = [style.score(each.features).to(scores[0]) for each in sets[:accepted]]
        widest = max(range(len(limits)), key=lambda index: float(limits[index]))
        self.allowance = fit_allowance(scores[0], styles[0], styles[1 + widest], limits[widest])
        self.members += [style] if len(self.allowance) else []

    def _member_scores(self, features: Supplied) -> list[Tensor]:
        levels, columns = list(features.levels.values()), []
        for member, (place, offset) in zip(self.members, self._plan, strict=False):
            scores = member._score(features if place < 0 else cast(Supplied, Features(levels[place])))
            columns.append((scores + offset).log() if offset else scores)
        return columns

    def _standard(self, signals: Tensor) -> Tensor:
        return ((signals - self.centres) / self.spreads).maximum(self.floors)

    def _score(self, features: Supplied) -> Tensor:
        signals = torch.stack(self._member_scores(features), dim=1)
        if self.probes.numel():
            signals = torch.cat([signals, _probed(cast(Features, features)) @ self.probes], dim=1)
        scores = (self._standard(signals) * self.weights).sum(dim=1)
        return allowed(scores, self.members[-1]._score(features), self.allowance) if len(self.allowance) else scores

    def explain(self) -> Table:
        """Each signal with its layer, its weight and how well it told the outliers of the rehearsal apart."""
        self._require_fitted()
        inner = [name.removeprefix("layers.") for name in self._widths or () if name.startswith("layers.")][1:]
        names = [
            (member.name, inner[place] if place >= 0 else str(member.needs))
            for member, (place, _) in zip(self.members, self._plan, strict=False)
        ]
        names += [("linear probe", "last layers")] * (len(self.weights) - len(names))
        aurocs = [f"{100 * auroc:.0f}" for auroc in self.separations.tolist()] or [""] * len(names)
        rows = [
            (*name, "veto" if floor > 0 else f"{weight:.0%}" if weight else "dropped", "" if floor > 0 else auroc)
            for name, weight, floor, auroc in zip(names, self.weights.tolist(), self.floors, aurocs, strict=True)
        ]
        note = (
            "The fewer the classes, the more inner layers weigh, and the less the logits. A veto counts only beyond "
            "the ordinary range."
        )
        note += " AUROC is on the outliers of the rehearsal, which moved the weights." if len(self.separations) else ""
        note += " Inputs of an unusual style may score higher before they are novel." if len(self.allowance) else ""
        return Table("Signals", ("Signal", "Reads", "Weight", "AUROC"), rows, note, text_columns=2)

    def _upgraded(self, tensors: storage.Tensors) -> storage.Tensors:
        """A file without weights is a plain mean of its members."""
        if "weights" in tensors:
            return tensors
        ones = torch.ones_like(tensors["centres"])
        empty = dict.fromkeys(("separations", "probes", "allowance"), ones[:0])
        plain = {"weights": ones / len(ones), "floors": _signals.FLOOR * ones, "places": -ones, "log_offsets": 0 * ones}
        return tensors | empty | plain


def _probed(features: Features) -> Tensor:
    """What the probes read: the last layers, each at unit length."""
    inner = (Features(features.levels[name]).unit_embedding for name in _signals.inner_levels(features))
    return torch.cat([*inner, features.unit_embedding], dim=1)


def _with_probe(
    sets: list[Examples], features: list[Features], tables: list[Tensor], taught: list[int]
) -> tuple[Tensor, list[Tensor]]:
    """A probe for the last of the `taught` sets against the others, and the tables with its scores added."""
    rows, sizes = [_probed(each) for each in features], [len(features[index]) for index in taught]
    sources = [
        torch.arange(size) if (own := sets[i].sources) is None else own for i, size in zip(taught, sizes, strict=True)
    ]
    device = rows[0].device
    is_outlier = torch.arange(sum(sizes), device=device) >= sum(sizes[:-1])
    probe, held_out = fit_probe(torch.cat([rows[index] for index in taught]), is_outlier, torch.cat(sources).to(device))
    columns = dict(enumerate(each.double() @ probe for each in rows)) | dict(
        zip(taught, held_out.split(sizes), strict=True)
    )
    return probe, [torch.cat([table, columns[index][:, None].to(table)], dim=1) for index, table in enumerate(tables)]
