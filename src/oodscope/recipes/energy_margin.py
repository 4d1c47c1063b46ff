"""Energy-bounded learning (Liu et al., arXiv:2010.03759)."""

import math

import torch
from torch import Tensor, nn

from oodscope import options
from oodscope.errors import OodscopeError
from oodscope.recipes.outlier_exposure import WithOutliers
from oodscope.training.objective import Outputs, Step, Training
from oodscope.training.rows import Rows

LEAST_GAP = 8.0
MEASURED_BATCHES = 8
MEASURED_BATCH_SIZE = 64


class EnergyMargin(WithOutliers, name="energy-margin"):
    """Pushes the energy of labelled rows below one margin, and that of outliers above another."""

    weight: float = 0.1
    inside: float | None = None
    """The lower margin. By default the labelled rows' median energy at the start, but at least 8 below `outside`."""
    outside: float | None = None
    """The upper margin. By default the outliers' median energy at the start, but at least 8 above a given `inside`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        inside = -math.inf if self.inside is None else options.number(self.inside, "inside", -1e6, 1e6)
        outside = math.inf if self.outside is None else options.number(self.outside, "outside", -1e6, 1e6)
        if inside >= outside:
            raise OodscopeError(
                f"Known inputs have the lower energy, so inside ({inside:g}) must be below outside ({outside:g})."
            )

    def begin(self, training: Training) -> None:
        super().begin(training)
        if training.extractor.anatomy.output == "probabilities":
            raise OodscopeError("The model gives probabilities, whose energy is always 0. Have it return its logits.")
        inside, outside = self.inside, self.outside
        if outside is None:
            outside = max(_median_energy(training, self._outliers), -math.inf if inside is None else inside + LEAST_GAP)
        if inside is None:
            inside = min(_median_energy(training, training.data), outside - LEAST_GAP)
        self._margins = _Margins(inside, outside)
        training.modules.append(self._margins)

    def loss(self, step: Step, outputs: Outputs, extra: Outputs) -> Tensor:
        inside, outside = self._margins.values.unbind()
        too_high, too_low = _energy(outputs.logits) - inside, outside - _energy(extra.logits)
        return self.weight * (too_high.relu().square().mean() + too_low.relu().square().mean())


class _Margins(nn.Module):
    """Checkpointed, since a resumed run may start from other weights and so measure other energies."""

    values: Tensor

    def __init__(self, inside: float, outside: float) -> None:
        super().__init__()
        self.values = nn.Buffer(torch.tensor([inside, outside], dtype=torch.float32))


def _energy(logits: Tensor) -> Tensor:
    return -logits.logsumexp(dim=1)


def _median_energy(training: Training, rows: Rows) -> float:
    inputs = rows.sample(min(rows.count, MEASURED_BATCHES * MEASURED_BATCH_SIZE))
    starts = range(0, len(inputs), MEASURED_BATCH_SIZE)
    logits = [training.extractor(inputs[start : start + MEASURED_BATCH_SIZE]).logits for start in starts]
    return float(_energy(torch.cat([each for each in logits if each is not None])).median())
