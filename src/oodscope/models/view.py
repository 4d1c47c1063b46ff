"""A model as attacks and detectors that run it again see it: from raw inputs, and differentiable."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from oodscope.errors import OodscopeError
from oodscope.features import Features, Head
from oodscope.models.extractor import Extractor

WITHOUT_GRADIENTS = "Take that step out, or use a detector that needs none, tuned on outliers= (--outliers) if at all."


@dataclass(frozen=True)
class View:
    """Each method applies the preprocessing and the model to one batch, and leaves the model as it was."""

    extractor: Extractor
    low: float
    high: float
    """The range of ordinary raw inputs."""
    head: Head | None = None
    """Gives the logits where the model is an encoder."""

    @staticmethod
    def over(extractor: Extractor, least: float, most: float, head: Head | None = None) -> "View":
        """For inputs seen from `least` to `most`. Pixels need not have reached 0 and 1 to range over them."""
        pixels = least >= 0 and 0.5 < most <= 1
        return View(extractor, *((0.0, 1.0) if pixels else (least, most)), head)

    @property
    def span(self) -> float:
        return self.high - self.low or 1.0

    @property
    def device(self) -> torch.device:
        return self.extractor.device

    @property
    def level_names(self) -> list[str]:
        return [*(tap.name for tap in self.extractor.anatomy.layers), "embedding"]

    def features(self, inputs: Tensor) -> Features:
        """Everything from one pass, without gradients."""
        found = self.extractor(inputs)
        return found if self.head is None else Features(found.embedding, head=self.head, layers=found.layers)

    def logits(self, inputs: Tensor) -> Tensor:
        if self.head is None:
            return self.extractor.logits(inputs)
        head = Head(*(part.clone() for part in self.head))  # one fitted in inference mode cannot enter a graph
        return head.logits(self.levels(inputs, "embedding")["embedding"])

    def levels(self, inputs: Tensor, *names: str) -> dict[str, Tensor]:
        """These of `Features.levels`. The model runs only as far as they need."""
        return self.extractor.levels(inputs, names)


@contextmanager
def tracking(inputs: Tensor) -> Iterator[Tensor]:
    """A copy of the inputs whose gradient can be taken within the block, whatever mode the caller is in."""
    if not inputs.is_floating_point():
        raise OodscopeError(
            f"Input gradients need float inputs, not {inputs.dtype}. Give floats, such as pixels divided by 255. "
            "For token numbers, use a detector that needs no gradients, tuned on outliers= (--outliers) if at all."
        )
    with torch.inference_mode(False), torch.enable_grad():
        yield inputs.detach().clone().requires_grad_()


def input_gradient(outputs: Tensor, weights: Tensor, inputs: Tensor, again: bool = False) -> Tensor:
    """The gradient of Σ weights · outputs in the tracked inputs. `again` keeps the graph for another call."""
    gradient, cause = None, "the model or its preprocessing detaches or rounds its input"
    try:
        if outputs.requires_grad:
            (gradient,) = torch.autograd.grad(outputs, inputs, weights.to(outputs), again, allow_unused=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = str(error)
    if gradient is None:
        raise OodscopeError(f"The model gives no input gradients ({cause}). {WITHOUT_GRADIENTS}")
    return gradient.nan_to_num(0)


def against_rivals(logits: Tensor, classes: Tensor) -> Tensor:
    """The gradient of log p(class) in the logits, up to a positive factor for each row.

    Written out, it neither saturates on confident inputs nor underflows in half precision.
    """
    chosen = classes[:, None]
    return logits.detach().scatter(1, chosen, -torch.inf).softmax(dim=1).neg().scatter(1, chosen, 1.0)
