"""One forward pass of an unmodified model, turned into `Features`."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn

from oodscope.arrays import channel_statistics, widen
from oodscope.data.batches import Batch
from oodscope.errors import OodscopeError
from oodscope.features import Features, Head
from oodscope.models.anatomy import Anatomy, Tap, examine, head_of
from oodscope.models.borrowing import borrowed, call, class_outputs, placement

Preprocess: TypeAlias = Callable[[Tensor], Tensor]
Shape: TypeAlias = tuple[int | None, ...]
"""The shape of one input, with None for an axis whose length may vary."""

EXAMPLE_ROWS = 4


@dataclass
class Extractor:
    model: nn.Module
    preprocess: Preprocess | None
    anatomy: Anatomy
    input_shape: Shape | None = None
    """What the model may be given. While this is None, any shape passes and is noted."""
    shapes_seen: set[tuple[int, ...]] = field(default_factory=set)

    @classmethod
    def examining(
        cls,
        model: nn.Module,
        preprocess: Preprocess | None,
        batch: Batch,
        embedding_layer: str | None,
        style_layer: str | None,
        needs_embedding: bool,
    ) -> Self:
        examples = prepare(model, preprocess, example_inputs(batch)[:EXAMPLE_ROWS])
        if len(examples) == 1:
            examples = torch.cat([examples, examples])  # so that no squeeze() hides the batch axis
        anatomy = examine(
            model, examples, embedding_layer=embedding_layer, style_layer=style_layer, needed=needs_embedding
        )
        return cls(model, preprocess, anatomy)

    @property
    def device(self) -> torch.device:
        return placement(self.model)[0]

    @cached_property
    def head(self) -> Head | None:
        """The final linear layer, if it is what turns the embedding into the logits."""
        tap = self.anatomy.head
        if tap is None or tap != self.anatomy.embedding:
            return None
        return head_of(self.model.get_submodule(tap.module), self.anatomy.scale)

    def __call__(self, inputs: Tensor) -> Features:
        with torch.no_grad():
            logits, taken = self._run(inputs, embedding=self.anatomy.embedding, style=self.anatomy.style)
        layers = {"style": taken["style"]} if "style" in taken else None
        return Features(taken.get("embedding"), logits, head=self.head, layers=layers)

    def logits(self, inputs: Tensor) -> Tensor:
        """The logits alone, differentiable with respect to the raw inputs."""
        logits, _ = self._run(inputs)
        return nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits

    def _run(self, inputs: Tensor, **taps: Tap | None) -> tuple[Tensor, dict[str, Tensor]]:
        if self.anatomy.output == "activated" and self.anatomy.head is not None:
            taps["logits"] = replace(self.anatomy.head, side="output")
        wanted = {role: tap for role, tap in taps.items() if tap is not None}
        taken: dict[str, Tensor] = {}

        def take(role: str, tap: Tap, call: int, given: Any, output: Any) -> None:
            if call == tap.call:  # reduced here, so that no feature map outlives its layer
                values = given if tap.side == "input" else output
                taken[role] = channel_statistics(tap.maps(values)) if role == "style" else tap.vectors(values)

        prepared = prepare(self.model, self.preprocess, inputs)
        self._admit(tuple(prepared.shape[1:]))
        listeners = [(self.model.get_submodule(t.module), partial(take, r, t)) for r, t in wanted.items()]
        with borrowed(self.model, listeners):
            output = widen(class_outputs(self.model, prepared))
        if missed := [str(tap) for role, tap in wanted.items() if role not in taken]:
            raise OodscopeError(
                f"The model did not reach {missed[0]} on these inputs. It must run the same layers for "
                "every input, and must not be compiled in place."
            )
        if self.anatomy.output == "probabilities":
            output = output.clamp_min(torch.finfo(output.dtype).tiny).log()
        return taken.get("logits", output), taken

    def take_shapes(self) -> set[tuple[int, ...]]:
        shapes, self.shapes_seen = self.shapes_seen, set()
        return shapes

    def settle_shape(self) -> Shape:
        """From now on admit only what the inputs so far had in common."""
        shapes = self.take_shapes()
        if len({len(shape) for shape in shapes}) > 1:
            raise OodscopeError(f"The inputs have shapes of different ranks: {shapes}. Prepare all in the same way.")
        self.input_shape = tuple(axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes, strict=True))
        return self.input_shape

    def _admit(self, shape: tuple[int, ...]) -> None:
        expected = self.input_shape
        if expected is None:
            self.shapes_seen.add(shape)
        elif len(shape) != len(expected) or any(
            length not in (None, found) for length, found in zip(expected, shape, strict=True)
        ):
            raise OodscopeError(
                f"Each input reaches the model with shape {shape}, but the guard was fitted on shape "
                f"{expected}. Reshape or resize the inputs; for a single input x, pass x[None]."
            )


def example_inputs(batch: Batch) -> Tensor:
    """Finite inputs with which to examine a model."""
    if isinstance(batch.inputs, Features):
        raise OodscopeError("The data holds stored features, not inputs. Leave the model out (pass None).")
    return batch.inputs.nan_to_num(0, 0, 0)


def prepare(model: nn.Module, preprocess: Preprocess | None, inputs: Tensor) -> Tensor:
    """Raw inputs as the model takes them. They are copied, in case either step works in place."""
    device, dtype = placement(model)
    wide = torch.promote_types(dtype, torch.float32) if inputs.is_floating_point() else None
    inputs = inputs.to(device, wide, copy=True)
    if preprocess is not None:
        with borrowed(preprocess) if isinstance(preprocess, nn.Module) else nullcontext():
            inputs = call(preprocess, inputs, "preprocessing")
        if not isinstance(inputs, Tensor):
            raise OodscopeError(f"preprocess must return a tensor, not a {type(inputs).__name__}.")
    return inputs.to(device, dtype if inputs.is_floating_point() else None)
