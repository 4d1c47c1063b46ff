"""A model as attacks and detectors that run it again see it: from raw inputs, and differentiable."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor

from oodscope.data.batches import Inputs, Reading
from oodscope.errors import OodscopeError
from oodscope.features import Features, Head
from oodscope.models.adapter import Feed
from oodscope.models.borrowing import borrowed
from oodscope.models.extractor import Extractor
from oodscope.models.tracing import Tap

WITHOUT_GRADIENTS = "Take that step out, or use a detector that needs none, tuned on outliers= (--outliers) if at all."


@dataclass(frozen=True)
class _Multiplied(Feed):
    copies: int = 1

    @property
    def count(self) -> int:
        return self.copies * len(self.main)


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
    def last_layer(self) -> Head | None:
        """What turns the embedding into the logits, if a linear layer does."""
        return self.head or self.extractor.head

    def batches(self, inputs: Tensor) -> Iterator[Tensor]:
        """On the model's device, and of a size that suits it."""
        step = Reading(model_device=self.device.type).rows_per_batch(inputs.shape[1:])
        return (batch.to(self.device) for batch in inputs.split(step))

    @property
    def level_names(self) -> list[str]:
        return [*(tap.name for tap in self.extractor.anatomy.layers), "embedding"]

    def features(self, inputs: Inputs) -> Features:
        """Everything from one pass, without gradients."""
        found = self.extractor(inputs)
        return found if self.head is None else Features(found.embedding, head=self.head, layers=found.layers)

    def logits(self, inputs: Tensor) -> Tensor:
        return self.extractor.logits(inputs) if self.head is None else self.outputs(inputs)["logits"]

    def outputs(self, inputs: Tensor, copies: int = 1) -> dict[str, Tensor]:
        """The logits and any embedding, differentiable. `copies` is how often the caller repeats the batch midway."""
        feed = _Multiplied(next(self.extractor.adapter.feeds(inputs)).tensors, copies=copies)
        found = self.extractor.outputs(feed, {"embedding": self.extractor.anatomy.embedding})
        if self.head is None:
            return found
        embedding = found.get("embedding", found["logits"])  # an encoder's is its output
        head = Head(*(part.clone() for part in self.head))  # one fitted in inference mode cannot enter a graph
        return {"embedding": embedding, "logits": head.logits(embedding)}

    def logits_after(self, inputs: Tensor, tap: Tap, edit: Callable[[Tensor], Tensor]) -> Tensor:
        """The logits when the N×C×positions maps at the output of a module are edited."""
        thread, calls = threading.get_ident(), count()

        def hook(_module: object, _given: object, output: Any) -> Any:
            if threading.get_ident() != thread or next(calls) != tap.call:
                return None
            values, *others = (output,) if isinstance(output, Tensor) else output
            edited, axis = values.clone(), 1 if tap.channels_first else -1
            places = edited.movedim(axis, 1)
            places.copy_(edit(tap.maps(values)).reshape(places.shape))
            return edited if isinstance(output, Tensor) else (edited, *others)

        model = self.extractor.model
        with borrowed(model), model.get_submodule(tap.module).register_forward_hook(hook):
            return self.logits(inputs)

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


def agree(logits: Tensor, reference: Tensor) -> bool:
    """Whether two routes through a model gave the same logits, allowing for a GPU's TF32 products."""
    return bool((logits - reference).norm() <= 2e-3 * reference.norm())
