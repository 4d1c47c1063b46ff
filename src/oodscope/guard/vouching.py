"""How added classes claim inputs, as tensor operations that `check` and the ONNX graph both run."""

import numpy as np
import torch
from torch import Tensor

from oodscope.arrays import Array, as_array
from oodscope.guard.additions import Additions
from oodscope.guard.calibration import Calibration
from oodscope.guard.conformal import Reference
from oodscope.guard.lookup import Lookup, exact
from oodscope.storage import Tensors


class Vouching:
    """An input goes to an added class that accepts it, if it was novel or if that Gaussian is the nearest."""

    def __init__(self, additions: Additions, calibration: Calibration, class_names: tuple[str, ...]) -> None:
        self._additions, self._false_alarm = additions, exact(calibration.promise.false_alarm)
        self._labels = torch.tensor([class_names.index(name) for name in additions.names])
        self._novelty = _Signal("score", "p_value", additions.references(), calibration.scores, calibration)
        self._style = None
        if (ordinary := calibration.shift_scores) is not None:  # a class may have a style of its own
            spread = float(np.ptp(np.quantile(ordinary, [0.16, 0.84]))) / 2
            references = [
                Reference(as_array(each.held.shift_scores), as_array(each.examples.shift_scores), spread)
                for each in additions.classes
            ]
            self._style = _Signal("shift_score", "shift_p_value", references, ordinary, calibration)

    def __call__(self, embedding: Tensor, found: Tensors) -> Tensors:
        """The columns of findings as the added classes change them, and `label` as a class index."""
        points, added = self._additions.whitened(embedding), len(self._labels)
        places = self._novelty.lookup.places(self._additions.departures(points), torch.arange(added))
        accepted = self._novelty.lookup.p_values[places] > self._false_alarm
        distances = self._additions.squared_distances(points)
        own, chosen = distances[:, -added:].where(accepted, torch.inf).min(dim=1)
        least = distances.amin(dim=1)
        claimed = accepted.any(dim=1) & ((own <= least) | (found["p_value"] <= self._false_alarm))

        # Far from every mean, Gaussian tails would make the nearest class a certainty.
        temperature = 2 * (least[:, None] / points.shape[1]).clamp_min(1)
        chance = (-distances / temperature).softmax(dim=1)[:, -added:].gather(1, chosen[:, None])[:, 0]
        changed = {
            "label": self._labels[chosen].where(claimed, found["prediction"]),
            "confidence": chance.where(claimed, found["confidence"]),
            **self._novelty.vouched(found, claimed, places.gather(1, chosen[:, None])[:, 0]),
        }
        if self._style is not None:
            changed |= self._style.vouched(found, claimed, self._style.lookup.places(found["shift_score"], chosen))
        return found | changed


class _Signal:
    """Novelty or style: each added class's p-values, and the score of an ordinary row that has each of them."""

    def __init__(
        self, score: str, p_value: str, references: list[Reference], ordinary: Array, calibration: Calibration
    ) -> None:
        self._score, self._p_value = score, p_value
        self.lookup = Lookup([each.steps(calibration.promise) for each in references])
        quantiles = np.interp(1 - self.lookup.p_values.numpy(), np.linspace(0, 1, len(ordinary)), np.sort(ordinary))
        self._scores = torch.from_numpy(quantiles)

    def vouched(self, found: Tensors, claimed: Tensor, places: Tensor) -> Tensors:
        """Claimed rows get their class's own p-value if it is higher, with a score to match."""
        scores, p_values, own = found[self._score], found[self._p_value], self.lookup.p_values[places]
        higher = claimed & (own > p_values)
        return {
            self._score: scores.minimum(self._scores[places]).where(higher, scores),
            self._p_value: own.where(higher, p_values),
        }
