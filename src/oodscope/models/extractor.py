"""One forward pass of an unmodified model, turned into `Features`."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn

from oodscope.arrays import widen
from oodscope.data.batches import Inputs
from oodscope.data.items import Items
from oodscope.errors import OodscopeError
from oodscope.features import Features, Head, two_class
from oodscope.models.adapter import Adapter, Feed
from oodscope.models.anatomy import Anatomy, Tap, examine, head_of
from oodscope.models.borrowing import as_rows, borrowed, output_parts, placement

Shape: TypeAlias = tuple[int | None, ...]
"""The shape of one input, with None for an axis whose length may vary."""

EXAMPLE_ROWS = 4


@dataclass
class Extractor:
    adapter: Adapter
    anatomy: Anatomy
    input_shape: Shape | None = None
    """What the model may be given. While this is None, any shape passes and is noted."""
    shapes_seen: set[Shape] = field(default_factory=set)

    @classmethod
    def examining(
        cls, adapter: Adapter, inputs: Inputs, embedding_layer: str | None, style_layer: str | None, needed: bool
    ) -> Self:
        """`needed` says whether to fail if no embedding is found."""
        if isinstance(inputs, Items):
            examples: Inputs = Items(inputs.kind, inputs.values[:1] * 2)  # equally long, so no padding is in play
        else:  # at least two, so that no squeeze() hides the batch axis
            examples = inputs[torch.arange(max(2, min(EXAMPLE_ROWS, len(inputs)))) % len(inputs)].nan_to_num(0, 0, 0)
        feed = next(adapter.feeds(examples))
        return cls(
            adapter, examine(adapter, feed, embedding_layer=embedding_layer, style_layer=style_layer, needed=needed)
        )

    @property
    def model(self) -> nn.Module:
        return self.adapter.model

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

    def drop_head(self) -> None:
        """From now on give the embedding without logits."""
        self.anatomy = replace(self.anatomy, output="embedding", head=None)

    @torch.no_grad()
    def __call__(self, inputs: Inputs) -> Features:
        batches, order = [], []
        for feed in self.adapter.feeds(inputs):
            output, taken = self._run(feed, embedding=self.anatomy.embedding, style=self.anatomy.style)
            layers = {"style": self.adapter.style(taken["style"], feed)} if "style" in taken else None
            if self.anatomy.output == "embedding":
                batches.append(Features(taken.get("embedding", output), layers=layers))
            else:
                batches.append(Features(taken.get("embedding"), output, head=self.head, layers=layers))
            order += feed.rows or []
        features = Features.concatenate(batches)
        return features[torch.tensor(order).argsort()] if order else features

    def logits(self, inputs: Tensor) -> Tensor:
        """The logits alone, differentiable with respect to the raw inputs."""
        return two_class(self._run(next(self.adapter.feeds(inputs)))[0], dim=1)

    def _run(self, feed: Feed, **taps: Tap | None) -> tuple[Tensor, dict[str, Tensor]]:
        if self.anatomy.output == "activated" and self.anatomy.head is not None:
            taps["logits"] = replace(self.anatomy.head, side="output")
        wanted = {role: tap for role, tap in taps.items() if tap is not None}
        taken: dict[str, Tensor] = {}

        def take(role: str, tap: Tap, call: int, given: Any, output: Any) -> None:
            if call == tap.call:  # reduced here, so that no feature map outlives its layer
                reduce = tap.style if role == "style" else tap.vectors
                taken[role] = reduce(given if tap.side == "input" else output, feed.filled)

        self._admit(feed)
        listeners = [(self.model.get_submodule(t.module), partial(take, r, t)) for r, t in wanted.items()]
        with borrowed(self.model, listeners):
            output = widen(as_rows(output_parts(self.adapter.run(feed))[self.anatomy.part], feed.count))
        if missed := [str(tap) for role, tap in wanted.items() if role not in taken]:
            raise OodscopeError(
                f"The model did not reach {missed[0]} on these inputs. It must run the same layers for "
                "every input, and must not be compiled in place."
            )
        if self.anatomy.output == "probabilities":
            output = output.clamp_min(torch.finfo(output.dtype).tiny).log()
        return taken.get("logits", output), taken

    def take_shapes(self) -> set[Shape]:
        shapes, self.shapes_seen = self.shapes_seen, set()
        return shapes

    def settle_shape(self) -> Shape:
        """From now on admit only what the inputs so far had in common."""
        shapes = self.take_shapes()
        if len({len(shape) for shape in shapes}) > 1:
            raise OodscopeError(f"The inputs have shapes of different ranks: {shapes}. Prepare all in the same way.")
        self.input_shape = tuple(axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes, strict=True))
        return self.input_shape

    def _admit(self, feed: Feed) -> None:
        shape: Shape = tuple(feed.main.shape[1:])
        if feed.filled is not None or self.adapter.kind in ("text", "audio"):
            shape = (None,) * len(shape)  # sequences come in any length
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
