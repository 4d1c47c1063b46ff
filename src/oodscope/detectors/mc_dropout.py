"""Monte Carlo dropout (Gal & Ghahramani 2016, arXiv:1506.02142).

The model stays in evaluation mode, and its calls to dropout are answered with seeded masks. All rows share a pass's
masks, so the passes are a fixed set of thinned networks, and a score depends on its input alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from oodscope.detectors._rerunning import ModelDetector
from oodscope.detectors.base import fitted
from oodscope.detectors.ensemble import SeveralPredictions
from oodscope.errors import OodscopeError
from oodscope.features import Features
from oodscope.models.view import View, agree

OF_CHANNELS = (functional.dropout1d, functional.dropout2d, functional.dropout3d)
MOST_PASSES = 10_000
VALUES_AT_ONCE = 2**20  # at the first dropout, over the passes that run side by side
NO_AXIS = -1  # a dropout of weights has no batch axis


class MonteCarloDropout(SeveralPredictions, ModelDetector, name="mc-dropout"):
    """The doubt of many passes with dropout switched on (Gal & Ghahramani 2016)."""

    passes: int = 30
    seed: int = 0

    batch_axes: Tensor = fitted()
    """At each dropout, in the order of a pass."""
    fork_width: Tensor = fitted()
    """A row's values at the first dropout, where the passes can part; 0 if a connection goes round it."""

    def _check_options(self) -> None:
        super()._check_options()
        self._require_number("passes", 2, MOST_PASSES, whole=True)
        self._require_number("seed", 0, 2**32 // MOST_PASSES - 1, whole=True)

    def inputs_wanted(self, example: Tensor) -> int:
        return 1

    @torch.no_grad()
    def fit_inputs(self, inputs: Tensor, model: View) -> None:
        two, three = (_shapes_at_dropouts(inputs[[0] * rows], model) for rows in (2, 3))
        if not two:
            raise OodscopeError(
                "The model has no dropout for `mc-dropout`. Train with some, or choose another detector."
            )
        grown = ([axis for axis, size in enumerate(a) if size != b[axis]] for a, b in zip(two, three, strict=True))
        axes = [each[0] if each else NO_AXIS for each in grown]
        forks = not any(axes) and self._forks(inputs[[0, 0]], model, axes)
        self.batch_axes, self.fork_width = torch.tensor(axes), torch.tensor(two[0].numel() // 2 if forks else 0)

    @torch.no_grad()
    def score_inputs(self, inputs: Tensor, features: Features, model: View) -> Tensor:
        width = int(self.fork_width)
        at_once = min(self.passes, max(1, VALUES_AT_ONCE // width)) if width else 1
        rows = max(1, VALUES_AT_ONCE // (width * at_once)) if width else len(inputs)
        axes = self.batch_axes.long().tolist()
        return torch.cat([self._doubt(self._logits(part, model, axes, at_once)) for part in inputs.split(rows)])

    def _logits(self, inputs: Tensor, model: View, axes: list[int], at_once: int, passes: int | None = None) -> Tensor:
        """Rows × passes × classes."""
        seeds, parts = range(self.seed * MOST_PASSES, self.seed * MOST_PASSES + (passes or self.passes)), []
        for start in range(0, len(seeds), at_once):
            group = seeds[start : start + at_once]
            with _Dropouts(_Masks(group, axes)):
                parts.append(model.outputs(inputs, len(group))["logits"].unflatten(0, (len(group), -1)))
        return torch.cat(parts).transpose(0, 1)

    def _forks(self, inputs: Tensor, model: View, axes: list[int]) -> bool:
        """Whether repeating the batch at the first dropout gives what whole passes do."""
        whole = self._logits(inputs, model, axes, at_once=1, passes=3)
        try:
            return agree(self._logits(inputs, model, axes, at_once=3, passes=3), whole)
        except OodscopeError:
            return False


class _Dropouts(TorchFunctionMode):
    """Hands each dropout of this thread, whether a module or a function, to `answer`. The model is not touched."""

    def __init__(self, answer: Callable[[Tensor, float, bool], Tensor]) -> None:
        super().__init__()
        self._answer = answer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (func is functional.dropout or func in OF_CHANNELS) and 0 < kwargs["p"] < 1:
            return self._answer(args[0], kwargs["p"], func in OF_CHANNELS)
        return func(*args, **kwargs or {})


class _Masks:
    """The dropouts of one pass for each seed. With several seeds, the first dropout repeats the batch."""

    def __init__(self, seeds: Sequence[int], batch_axes: list[int]) -> None:
        self._randoms = [torch.Generator().manual_seed(seed) for seed in seeds]  # on the CPU, for any device
        self._axes, self._copies = iter(batch_axes), 1

    def __call__(self, values: Tensor, rate: float, of_channels: bool) -> Tensor:
        batch_axis = next(self._axes, None)
        if batch_axis is None:
            raise OodscopeError("The model ran more dropouts than in fitting. It must run the same for every input.")
        shape = [1 if axis == batch_axis or (of_channels and axis > 1) else n for axis, n in enumerate(values.shape)]
        drawn = torch.stack([torch.rand(shape, generator=random) for random in self._randoms])
        masks = ((drawn >= rate) / (1 - rate)).to(values)
        copies, self._copies = self._copies, len(masks)
        return (torch.unflatten(values, 0, (copies, -1)) * masks).flatten(0, 1)


def _shapes_at_dropouts(inputs: Tensor, model: View) -> list[torch.Size]:
    shapes = []

    def note(values: Tensor, rate: float, of_channels: bool) -> Tensor:
        shapes.append(values.shape)
        return values

    with _Dropouts(note):
        model.logits(inputs)
    return shapes
