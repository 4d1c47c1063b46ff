from collections.abc import Callable

import torch
from torch import Tensor

from oodscope.detectors.base import ModelDetector
from oodscope.detectors.softmax_baseline import log_odds_against_top
from oodscope.errors import OodscopeError


class Odin(ModelDetector, name="odin"):
    """`msp` at a high temperature, after a step that raises it (Liang et al. 2018, arXiv:1706.02690)."""

    temperature: float = 1000.0
    step: float = 0.0014
    """In the units of the raw inputs, before `preprocess`."""

    def _check_options(self) -> None:
        self._require_number("temperature", 1e-6, 1e6)
        self._require_number("step", 0, 1e6)

    def score_inputs(self, inputs: Tensor, logits_of: Callable[[Tensor], Tensor]) -> Tensor:
        if not inputs.is_floating_point():
            raise OodscopeError(f"`odin` needs float inputs, not {inputs.dtype}. Choose another detector.")
        with torch.inference_mode(False), torch.enable_grad():
            start = inputs.clone().requires_grad_()
            logits = logits_of(start)
            if not logits.requires_grad:
                raise OodscopeError("`odin` needs gradients, but the model or preprocessing detaches its input.")
            # The gradient of log p(top) in the logits, up to a positive factor. Written out, it neither
            # saturates at low temperatures nor underflows in half precision at high ones.
            top = logits.argmax(dim=1, keepdim=True)
            rivals = (logits.detach() / self.temperature).scatter(1, top, -torch.inf).softmax(dim=1)
            (gradient,) = torch.autograd.grad(logits, start, (-rivals).scatter(1, top, 1.0))
        with torch.no_grad():
            logits = logits_of(inputs + self.step * gradient.sign())
        return log_odds_against_top(logits.double() / self.temperature)
