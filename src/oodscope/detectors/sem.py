"""SEM (Yang, Zhou & Liu, arXiv:2204.05306): the density of top features over that of low-layer statistics.

Dividing by the style's density forgives an unfamiliar style. Unbounded, it also lets an input with wild statistics
outscore ordinary ones, so the default caps it. It also brings the top features to unit length: noise barely
excites a network, and short feature vectors lie between the components, where the density is high.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from oodscope import options
from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.errors import OodscopeError, listing
from oodscope.features import Features, Needs
from oodscope.models.layers import Layers
from oodscope.stats.density import Density, affordable
from oodscope.stats.summary import Request, SampleOf, Summary, classes_of

SAMPLE = SampleOf(50_000)
FLOAT32_FLOOR = 149 * math.log(2)  # 103.3: minus the log of float32's least number, which the authors' code adds
MOST_COMPONENTS = 100


class _Formula(NamedTuple):
    weight: float
    cap: float
    reduction: str
    shared: bool
    normalise: bool


FORMULAS = {
    "capped": _Formula(0.01, FLOAT32_FLOOR, "plain", shared=True, normalise=True),
    "paper": _Formula(1.0, math.inf, "class-variance", shared=False, normalise=False),
    "released": _Formula(0.01, FLOAT32_FLOOR, "plain", shared=True, normalise=False),
}


class Sem(Detector, name="sem", needs=Needs.EMBEDDING | Needs.LAYERS):
    """−log p(top features) + weight · log p(style), with the second term capped (Yang et al., arXiv:2204.05306)."""

    formula: str = "capped"
    """`paper`: weight 1, no cap, class-variance PCA, a covariance for each component. `released`: the authors'
    code, with variances for deviations, no normalising constants, and the top term floored like the other."""
    weight: float | None = None
    cap: float | None = None
    """The most nats, before weighting, that an unfamiliar style can earn."""
    reduction: str | None = None
    """Of the style statistics: `plain` or `class-variance` PCA."""
    normalise: bool | None = None
    """Whether to bring the top features to unit length; a row longer than any in training keeps its excess. These
    four default to the formula's."""
    components: int | None = None
    """Of the top mixture. By default one a class, and at most 100."""
    style_components: int = 3
    dimensions: int = 50
    style_dimensions: int = 50
    layer: str | None = None
    """The module whose output is the top features, if not the embedding."""

    longest: Tensor = fitted()
    """Of the training rows' top features."""
    top_centre: Tensor = fitted()
    top_whitening: Tensor = fitted()
    top_means: Tensor = fitted()
    top_log_weights: Tensor = fitted()
    style_centre: Tensor = fitted()
    style_whitening: Tensor = fitted()
    style_means: Tensor = fitted()
    style_log_weights: Tensor = fitted()

    def _check_options(self) -> None:
        options.choice(self.formula, "`formula` of `sem`", FORMULAS)
        options.choice(self.reduction or "plain", "`reduction` of `sem`", ("plain", "class-variance"))
        options.choice(self.normalise, "`normalise` of `sem`", (True, False, None))
        for name in ("weight", "cap"):
            self._require_number(name, 0)
        for name in ("components", "style_components", "dimensions", "style_dimensions"):
            self._require_number(name, 1, whole=True)

    @property
    def _formula(self) -> _Formula:
        chosen = {name: getattr(self, name) for name in ("weight", "cap", "reduction", "normalise")}
        return FORMULAS[self.formula]._replace(**{name: value for name, value in chosen.items() if value is not None})

    def layers_wanted(self) -> Layers:
        return () if self.layer is None else [str(self.layer)]

    def requests(self, available: Needs) -> list[Request]:
        return [SAMPLE]

    def _fit(self, summary: Summary) -> None:
        sample, formula = summary.samples[SAMPLE], self._formula
        labels = classes_of(sample)
        components = self.components or min(len(labels.unique()), MOST_COMPONENTS, max(1, len(sample) // 5))
        self.longest = torch.linalg.vector_norm(self._level(sample), dim=1).max()
        top = Density.fit(self._top(sample), components, self.dimensions, shared=formula.shared)
        style = Density.fit(
            self._style(sample),
            affordable(self.style_components, len(sample)),
            self.style_dimensions,
            labels if formula.reduction == "class-variance" else None,
            formula.shared,
        )
        self.top_centre, self.top_whitening, self.top_means, self.top_log_weights = top
        self.style_centre, self.style_whitening, self.style_means, self.style_log_weights = style

    def _level(self, features: Features | Supplied) -> Tensor:
        levels, name = features.levels, "embedding" if self.layer is None else str(self.layer)
        if name not in levels:
            raise OodscopeError(f"`sem` reads the layer `{name}`, but the features have only {listing(levels)}.")
        return levels[name]

    def _top(self, features: Features | Supplied) -> Tensor:
        rows = self._level(features)
        if not self._formula.normalise:
            return rows
        lengths: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
        return rows / lengths.minimum(self.longest).clamp_min(torch.finfo(rows.dtype).tiny)

    def _style(self, features: Features | Supplied) -> Tensor:
        rows = features.style
        if self.formula == "released":  # the statistics are the means, then as many deviations
            rows = rows.clone()
            rows[:, rows.shape[1] - rows.shape[1] // 2 :].square_()
        return rows

    def _score(self, features: Supplied) -> Tensor:
        formula = self._formula
        top = Density(self.top_centre, self.top_whitening, self.top_means, self.top_log_weights)
        style = Density(self.style_centre, self.style_whitening, self.style_means, self.style_log_weights)
        top_term = top.log_kernel(self._top(features))
        style_term = style.log_kernel(self._style(features)).clamp_min(-formula.cap)
        if self.formula == "released":
            return formula.weight * style_term - top_term.clamp_min(-FLOAT32_FLOOR)
        return formula.weight * (style_term + style.log_constant) - top_term - top.log_constant
