"""AdaSCALE (Regmi 2025, arXiv:2503.08023): SCALE, with a share that follows how unstable the embedding is."""

import torch
from torch import Tensor, nn

from oodscope import progress
from oodscope.detectors._rerunning import ModelDetector
from oodscope.detectors.ash import sharpened
from oodscope.detectors.base import fitted
from oodscope.errors import OodscopeError
from oodscope.features import Features, Needs
from oodscope.models.view import View, input_gradient, tracking
from oodscope.perturb.distortions import channels_first

MOVED_SHARE = 0.05  # of the input's entries
SHIFT_SHARE, SHIFT_WEIGHT, SIZE_SHARE = 0.01, 10, 0.05
SAMPLE_VALUES = 2**26


class AdaScale(ModelDetector, name="adascale", needs=Needs.LOGITS | Needs.EMBEDDING | Needs.HEAD | Needs.GRADIENTS):
    """`energy` of logits that are scaled less where a small step moves the embedding more (Regmi 2025)."""

    variant: str = "a"
    """`a` scales the activations, and `l` the logits."""
    step: float = 0.5
    """In deviations of each channel of the training inputs."""
    low: float = 0.75
    high: float = 0.85
    """The shares of the activations that count as small, for the least and the most stable input."""
    rows: int = 1000
    """The most training inputs whose instability sets the scale."""

    deviation: Tensor = fitted()
    usual: Tensor = fitted()
    """The instabilities of ordinary inputs, in order."""

    def _check_options(self) -> None:
        self._require_choice("variant", ("a", "l"))
        self._require_number("step", 0, 1e6)
        self._require_number("low", 0, 1)
        self._require_number("high", self.low, 1)
        self._require_number("rows", 2, whole=True)

    def inputs_wanted(self, example: Tensor) -> int:
        if not example.is_floating_point():
            raise OodscopeError(f"`adascale` moves float inputs, not {example.dtype}. Choose another detector.")
        return min(self.rows, max(128, SAMPLE_VALUES // example.numel()))

    def fit_inputs(self, inputs: Tensor, model: View) -> None:
        axis = 1 if channels_first(inputs) is inputs else 3
        others = [each for each in range(inputs.ndim) if each != axis]
        self.deviation = inputs.float().std(dim=others, keepdim=True, correction=0).to(model.device)
        batches = progress.track(model.batches(inputs), "Measuring ordinary inputs", len(inputs))
        self.usual = torch.cat([self._instability(batch, model) for batch in batches]).sort().values

    def score_inputs(self, inputs: Tensor, features: Features, model: View) -> Tensor:
        assert features.embedding is not None and features.logits is not None and model.last_layer is not None
        active, logits = features.embedding.to(model.device).relu(), features.logits.to(model.device).double()
        rank = torch.searchsorted(self.usual, self._instability(inputs, model), right=True).double() / len(self.usual)
        width = active.shape[1]
        large = (width - ((self.high - rank * (self.high - self.low)) * width).round().long()).clamp_min(1)
        top = active.topk(max(1, width - round(self.low * width)), dim=1).values
        top = top * (torch.arange(top.shape[1], device=top.device) < large[:, None])
        if self.variant == "a":
            return -sharpened(logits, model.last_layer.bias.to(logits), active, top).logsumexp(dim=1)
        return -(logits * (active.sum(dim=1) / top.sum(dim=1).clamp_min(1e-30)).square()[:, None]).logsumexp(dim=1)

    def _instability(self, inputs: Tensor, model: View) -> Tensor:
        """How far the largest activations move, and how large they are, after a step on the idlest input entries."""
        with tracking(inputs) as start:
            before = model.outputs(start)
            top = nn.functional.one_hot(before["logits"].argmax(dim=1), before["logits"].shape[1])
            gradient = (input_gradient(before["logits"], top, start) * self.deviation).flatten(1)
        with torch.no_grad():
            idle = gradient.abs().topk(_count(MOVED_SHARE, gradient), dim=1, largest=False, sorted=False).indices
            signs = torch.zeros_like(gradient).scatter_(1, idle, gradient.gather(1, idle).sign()).view(inputs.shape)
            after = model.outputs(inputs + self.step * self.deviation * signs)["embedding"]
            largest, places = before["embedding"].topk(_count(SIZE_SHARE, after), dim=1)
            shift = (after.gather(1, places) - largest)[:, : _count(SHIFT_SHARE, after)].abs().sum(dim=1)
            return SHIFT_WEIGHT * shift + after.gather(1, places).relu().sum(dim=1)


def _count(share: float, rows: Tensor) -> int:
    return max(1, int(share * rows.shape[1]))
