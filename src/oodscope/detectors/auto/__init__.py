"""`auto`: scores that fail in different ways, weighed for one model without real outliers."""

from collections.abc import Sequence
from typing import ClassVar, cast

import torch
from torch import Tensor

from oodscope import storage
from oodscope.arrays import full_precision
from oodscope.detectors.auto import signals
from oodscope.detectors.auto.allowance import allowed, fit_allowance
from oodscope.detectors.auto.lessons import Examples, limit_for, probe_against, reweighed, without_outclassed
from oodscope.detectors.auto.signals import FLOOR, PROBE_WEIGHT, probed
from oodscope.detectors.base import Detector, Negatives, Supplied, fitted
from oodscope.features import Features, Needs
from oodscope.models.layers import MODEL_INPUT, USUAL_LAYERS, Layers
from oodscope.report.tables import Table
from oodscope.stats.summary import Request, SampleOf, Summary
from oodscope.stats.weighing import centres_and_spreads

SCALING_ROWS = 1000
LOGGED = ("mahalanobis", "mahalanobis++")  # squared distances, whose long tails would drown the other signals


class Auto(Detector, name="auto", needs=Needs.LOGITS | Needs.EMBEDDING):
    """Neighbour, Mahalanobis and logit scores across layers, weighed for this model; `explain()` says how."""

    negatives: ClassVar[Negatives] = "optional"

    # An entry for each member.
    places: Tensor = fitted()
    """Which of `Features.levels` it takes as its embedding, or −1 if it reads the features as they are."""
    log_offsets: Tensor = fitted()
    """0 if its score is used as it is, or else what is added before the logarithm is taken."""
    priors: Tensor = fitted()

    # An entry for each signal: first the members, and then the probes.
    centres: Tensor = fitted()
    spreads: Tensor = fitted()
    floors: Tensor = fitted()
    weights: Tensor = fitted()
    separations: Tensor = fitted()
    """The AUROC on the last outliers rehearsed; empty if there were none."""

    probes: Tensor = fitted()
    allowance: Tensor = fitted()
    """If this is not empty, a style detector follows the members."""

    def needs_of(self, available: Needs) -> Needs:
        if Needs.EMBEDDING in available:
            return (self.needs | Needs.LAYERS) & available
        return (Needs.LOGITS | Needs.LAYERS) & available if Needs.LOGITS in available else self.needs

    def layers_wanted(self) -> Layers:
        return USUAL_LAYERS

    @property
    def tunes_without_negatives(self) -> bool:
        return True

    def requests(self, available: Needs) -> list[Request]:
        return signals.requests(available)

    def _fit(self, summary: Summary) -> None:
        chosen, levels = signals.fitted_signals(summary), list(summary.example.levels)
        sample = summary.samples[SampleOf()]
        as_tensor = sample.main.new_tensor
        self.members = [each.detector for each in chosen]
        self.places = as_tensor([-1 if each.level is None else levels.index(each.level) for each in chosen])
        self.log_offsets = as_tensor([each.name in LOGGED for each in self.members])
        self.priors = as_tensor([each.weight for each in chosen])
        self.floors = as_tensor([each.floor for each in chosen])
        self._derive()
        self.rehearse(sample[:: max(1, len(sample) // SCALING_ROWS)])

    def _derive(self) -> None:
        self._plan = list(zip(map(int, self.places.tolist()), self.log_offsets.tolist(), strict=True))

    def tune(self, ordinary: Features, negatives: Features | None = None) -> None:
        self._require_fitted()
        outliers = [] if negatives is None else [Examples(self._readable(negatives))]
        self.rehearse(self._readable(ordinary), outliers=outliers)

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
        like, count = self.places, len(self._plan)
        accepted = [each.placed(like) for each in (Examples(ordinary), *shifted)]
        rejected = [each.placed(like) for each in outliers]
        self.members, self.allowance, self.separations = self.members[:count], like.new_zeros(0), like.new_zeros(0)
        tables = self._tables(accepted, rejected)
        probes = self.probes.shape[1]
        self.floors = torch.cat([self.floors[:count], like.new_full((probes,), FLOOR)])
        voting = self.floors < 0
        ordinary_rows = torch.cat([tables[each] for each in accepted])
        self.centres, self.spreads = (part.to(like) for part in centres_and_spreads(ordinary_rows))
        weights = signals.favouring_independent_logits(
            _votes_scaled(self.priors, voting[:count]),
            [each.name for each in self.members],
            self._standard(tables[accepted[0]]),
            ordinary.widths.get("logits", 0),
        )
        self.weights = torch.cat([_votes_scaled(weights, voting[:count]), like.new_full((probes,), PROBE_WEIGHT)])
        for each in rejected:
            known, novel = (self._standard(rows)[:, voting] for rows in (ordinary_rows, tables[each]))
            weights, aurocs = reweighed(self.weights[voting], known, novel, each.synthetic)
            if each.synthetic:  # such outliers flatter a probe, and say little of what only inner layers see
                on_last_layer = torch.cat([self.places < 0, voting.new_zeros(probes)])
                weights = without_outclassed(weights, aurocs, on_last_layer[voting])
            self.separations = torch.zeros_like(self.weights)
            self.weights[voting], self.separations[voting] = weights, aurocs
        if style is not None and shifted:
            scores = {each: self._fused(rows) for each, rows in tables.items()}
            limits = {each: limit_for(each, scores[each], [scores[o] for o in rejected]) for each in accepted[1:]}
            widest = max(limits, key=lambda each: float(limits[each]))
            usual, unusual = (style.score(each.features) for each in (accepted[0], widest))
            self.allowance = fit_allowance(scores[accepted[0]], usual, unusual, limits[widest])
            self.members += [style] if len(self.allowance) else []

    def _tables(self, accepted: list[Examples], rejected: list[Examples]) -> dict[Examples, Tensor]:
        """Each set's signals, with a new probe for each set of outliers."""
        every, probes = [*accepted, *rejected], []
        columns = {each: self._member_scores(cast(Supplied, each.features)) for each in every}
        for outliers in rejected if accepted[0].features.embedding is not None else ():
            probe, scores = probe_against(outliers, accepted, every)
            probes.append(probe)
            columns = {each: [*columns[each], column] for each, column in zip(every, scores, strict=True)}
        self.probes = torch.stack(probes, dim=1) if probes else self.places.new_zeros(0, 0)
        return {each: torch.stack(own, dim=1).nan_to_num() for each, own in columns.items()}

    def _member_scores(self, features: Supplied) -> list[Tensor]:
        levels, columns = list(features.levels.values()), []
        for member, (place, offset) in zip(self.members, self._plan, strict=False):
            scores = member._score(features if place < 0 else cast(Supplied, Features(levels[place])))
            columns.append((scores + offset).log() if offset else scores)
        return columns

    def _standard(self, table: Tensor) -> Tensor:
        return ((table - self.centres) / self.spreads).maximum(self.floors)

    def _fused(self, table: Tensor) -> Tensor:
        """A veto adds only what exceeds its floor."""
        return ((self._standard(table) - self.floors.clamp_min(0)) * self.weights).sum(dim=1)

    def _score(self, features: Supplied) -> Tensor:
        table = torch.stack(self._member_scores(features), dim=1)
        if self.probes.numel():
            table = torch.cat([table, probed(cast(Features, features)) @ self.probes], dim=1)
        scores = self._fused(table)
        return allowed(scores, self.members[-1]._score(features), self.allowance) if len(self.allowance) else scores

    def _member_readings(self) -> list[tuple[str, str]]:
        """Each member's name, and what it reads."""
        inner = [name.removeprefix("layers.") for name in self._widths or () if name.startswith("layers.")][1:]
        return [
            (member.name, inner[place] if place >= 0 else str(member.needs))
            for member, (place, _) in zip(self.members, self._plan, strict=False)
        ]

    @property
    def holds_inputs(self) -> bool:
        """Whether its banks hold rows of the model's own input."""
        return any(reads == MODEL_INPUT for _, reads in self._member_readings())

    def explain(self) -> Table:
        """Each signal with its layer, its weight and how well it told the outliers of the rehearsal apart."""
        self._require_fitted()
        names = self._member_readings()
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
        plain = {
            "priors": ones,
            "weights": ones / len(ones),
            "floors": FLOOR * ones,
            "places": -ones,
            "log_offsets": 0 * ones,
        }
        return tensors | empty | plain


def _votes_scaled(weights: Tensor, voting: Tensor) -> Tensor:
    """To a sum of 1, which leaves the vetoes out."""
    return weights.where(~voting, weights / weights[voting].sum())
