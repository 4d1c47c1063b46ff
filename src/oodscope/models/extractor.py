"""One forward pass of an unmodified model, turned into `Features`."""

from collections.abc import Iterable
from contextlib import suppress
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
from oodscope.models.anatomy import Anatomy, examine, head_of
from oodscope.models.borrowing import as_rows, borrowed, output_parts, placement
from oodscope.models.layers import Layers
from oodscope.models.tracing import Tap

Shape: TypeAlias = tuple[int | None, ...]
"""The shape of one input, with None for an axis whose length may vary."""

EXAMPLE_ROWS = 4
HEAD_OUTPUT = ":logits"  # no tap has this name


class _AllTaken(BaseException):
    """Ends a forward pass whose remaining layers are not needed. It is no error, so no model may catch it."""


@dataclass
class Extractor:
    adapter: Adapter
    anatomy: Anatomy
    input_shape: Shape | None = None
    """What the model may be given. While this is None, any shape passes and is noted."""
    shapes_seen: set[Shape] = field(default_factory=set)
    range_seen: tuple[float, float] | None = None
    """The least and greatest number in the raw inputs that were met meanwhile."""
    keep_mode: bool = False
    """For training: run the model in the mode that it is in, and not in evaluation mode."""

    @classmethod
    def examining(
        cls,
        adapter: Adapter,
        inputs: Inputs,
        embedding_layer: str | None,
        style_layer: str | None,
        needed: bool,
        layers: Layers = (),
    ) -> Self:
        """`needed` says whether to fail if no embedding is found."""
        if isinstance(inputs, Items):
            examples: Inputs = Items(inputs.kind, inputs.values[:1] * 2)  # equally long, so no padding is in play
        else:  # at least two, so that no squeeze() hides the batch axis
            examples = inputs[torch.arange(max(2, min(EXAMPLE_ROWS, len(inputs)))) % len(inputs)].nan_to_num(0, 0, 0)
        feed = next(adapter.feeds(examples))
        return cls(adapter, examine(adapter, feed, embedding_layer, style_layer, needed, layers))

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

    @cached_property
    def _level_taps(self) -> dict[str, Tap | None]:
        return {tap.name: tap for tap in self.anatomy.layers} | {"embedding": self.anatomy.embedding}

    @torch.no_grad()
    def __call__(self, inputs: Inputs) -> Features:
        if self.input_shape is None and isinstance(inputs, Tensor) and inputs.numel():
            ends = [float(inputs.amin()), float(inputs.amax()), *(self.range_seen or ())]
            self.range_seen = min(ends), max(ends)
        batches, order = [], []
        for feed in self.adapter.feeds(inputs):
            batches.append(self.features(feed))
            order += feed.rows or []
        features = Features.concatenate(batches)
        return features if order == sorted(order) else features[torch.tensor(order).argsort()]

    def features(self, feed: Feed) -> Features:
        output, taken = self._run(feed, self._level_taps | {"style": self.anatomy.style})
        layers = {"style": self.adapter.style(taken["style"], feed)} if "style" in taken else {}
        layers |= {tap.name: taken[tap.name] for tap in self.anatomy.layers}
        if self.anatomy.output == "embedding":
            return Features(taken.get("embedding", output), layers=layers)
        return Features(taken.get("embedding"), output, head=self.head, layers=layers)

    def logits(self, inputs: Tensor) -> Tensor:
        """The logits alone, differentiable with respect to the raw inputs."""
        return two_class(self._run(next(self.adapter.feeds(inputs)), {})[0], dim=1)

    def outputs(self, feed: Feed, taps: dict[str, Tap | None]) -> dict[str, Tensor]:
        """The logits and what passes the taps, differentiable with respect to the weights."""
        logits, taken = self._run(feed, taps)
        return taken | {"logits": two_class(logits, dim=1)}

    def levels(self, inputs: Tensor, names: Iterable[str]) -> dict[str, Tensor]:
        """These of `Features.levels`, differentiable likewise. The model runs no further than the last of them."""
        taps, taken = {name: self._level_taps[name] for name in names}, dict[str, Tensor]()
        feed = next(self.adapter.feeds(inputs))
        if None in taps.values():  # an encoder's embedding is its output
            output, taken = self._run(feed, taps)
            return {name: taken.get(name, output) for name in taps}
        with suppress(_AllTaken):
            self._forward(feed, taps, taken, stop_early=True)
        return {name: taken[name] for name in taps}

    def _run(self, feed: Feed, taps: dict[str, Tap | None]) -> tuple[Tensor, dict[str, Tensor]]:
        if self.anatomy.output == "activated" and self.anatomy.head is not None:
            taps = taps | {HEAD_OUTPUT: replace(self.anatomy.head, side="output")}
        taken: dict[str, Tensor] = {}
        output = widen(as_rows(output_parts(self._forward(feed, taps, taken))[self.anatomy.part], feed.count))
        if self.anatomy.output == "probabilities":
            output = output.clamp_min(torch.finfo(output.dtype).tiny).log()
        return taken.get(HEAD_OUTPUT, output), taken

    def _forward(
        self, feed: Feed, taps: dict[str, Tap | None], taken: dict[str, Tensor], stop_early: bool = False
    ) -> Any:
        """Run the model, and put what passes each tap into `taken`."""
        wanted = {role: tap for role, tap in taps.items() if tap is not None}

        def take(role: str, tap: Tap, call: int, given: Any, output: Any) -> None:
            if call == tap.call:  # reduced here, so that no feature map outlives its layer
                reduce = tap.style if role == "style" else tap.vectors
                values = given if tap.side == "input" else output_parts(output)[0]
                squeezed = feed.count == 1 and values.shape[:1] != (1,)  # squeeze() takes a lone row's batch axis too
                taken[role] = reduce(values[None] if squeezed else values, feed.filled)
                if stop_early and len(taken) == len(wanted):
                    raise _AllTaken

        self._admit(feed)
        adapter = self.adapter if self.keep_mode else self.adapter.evaluated()
        listeners = [(adapter.model.get_submodule(t.module), partial(take, r, t)) for r, t in wanted.items()]
        with borrowed(adapter.model, listeners, self.keep_mode):
            output = adapter.run(feed)
        if missed := [str(tap) for role, tap in wanted.items() if role not in taken]:
            raise OodscopeError(
                f"The model did not reach {missed[0]} on these inputs. It must run the same layers for "
                "every input, and compiled code hides its layers: pass the module as it was before compiling."
            )
        return output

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
                f"Each input reaches the model with shape {shape}, but fitting saw shape "
                f"{expected}. Reshape or resize the inputs; for a single input x, pass x[None]."
            )
