"""Running someone else's model, and leaving it as it was found."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import wraps
from itertools import chain, count
from typing import Any, ParamSpec, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from oodscope.errors import ModelError, OodscopeError

Listener: TypeAlias = Callable[[int, Any, Any], None]
"""Called after a module runs, with the number of its earlier runs, its first argument and its output."""

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_locks: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()


def unwrap(model: object) -> nn.Module:
    """The model inside a compiled or data-parallel wrapper, where hooks are sure to run."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    if not isinstance(model, nn.Module):
        raise OodscopeError(
            f"The model must be a torch.nn.Module (or None, for stored features), not a {type(model).__name__}."
        )
    return model


def parts_of(model: nn.Module) -> list[nn.Module]:
    """As `model.modules()` but quicker, since it makes no names. A shared part comes more than once."""
    parts = [model]
    for part in parts:
        if children := part._modules:
            parts += [child for child in children.values() if child is not None]
    return parts


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Where the model's inputs must be, and their floating-point type."""
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.is_floating_point():
            return tensor.device, tensor.dtype
    return torch.device("cpu"), torch.float32


def on_cpu(model: nn.Module) -> nn.Module:
    """The model on the CPU and in float32: a copy, unless it is so already."""
    moved: dict[int, Any] = {}
    for tensor in chain(model.parameters(), model.buffers()):
        values = tensor.detach().cpu()
        values = values.float() if values.is_floating_point() else values
        if (values.device, values.dtype) != (tensor.device, tensor.dtype):
            moved[id(tensor)] = nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values
    return deepcopy(model, moved) if moved else model


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, without its second of importing for programs that compile nothing."""

    @wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    return run


def lock_of(model: nn.Module) -> threading.RLock:
    return _locks.setdefault(model, threading.RLock())


def share_lock(model: nn.Module, twin: nn.Module) -> None:
    _locks[twin] = lock_of(model)


@contextmanager
def borrowed(
    model: nn.Module, listeners: Iterable[tuple[nn.Module, Listener]] = (), keep_mode: bool = False
) -> Iterator[None]:
    """Hold the model in evaluation mode, or its own, with hooks on it; undo both on the way out.

    Borrowers take turns, as a model may keep state during a pass.
    """
    with lock_of(model), ExitStack() as undo:
        for module in () if keep_mode else parts_of(model):
            if module.training:  # flag by flag: a model may be partly frozen, or override `train`
                undo.callback(setattr, module, "training", True)
                module.training = False
        for module, listener in listeners:
            undo.enter_context(module.register_forward_hook(_hook(listener), with_kwargs=True))
        yield


@contextmanager
def attributes_restored(model: nn.Module) -> Iterator[None]:
    """Undo what a pass stores on the model, such as a cache. Under tracing, that is tensors without values."""
    saved = [(state, dict(state)) for part in parts_of(model) for state in (vars(part), part._buffers)]
    try:
        yield
    finally:
        for state, before in saved:
            state.clear()
            state.update(before)


def _hook(listener: Listener) -> Callable[..., None]:
    thread, calls = threading.get_ident(), count()

    def hook(_: nn.Module, *given: Any) -> None:
        # The owner may be running or compiling the model in another thread. If the hook is removed meanwhile,
        # torch calls it there without the keyword arguments.
        if not torch.compiler.is_dynamo_compiling() and threading.get_ident() == thread:
            args, kwargs, output = given
            listener(next(calls), next(chain(args, kwargs.values()), None), output)

    return hook


def call(function: Callable[[Any], Any], inputs: Tensor | Mapping[str, Tensor], what: str) -> Any:
    """Run the user's code, adding the inputs' shape and type to a failure."""
    try:
        return function(inputs)
    except (torch.OutOfMemoryError, OodscopeError):
        raise
    except (RuntimeError, AssertionError, ValueError, IndexError, TypeError) as error:
        main = inputs if isinstance(inputs, Tensor) else next(iter(inputs.values()))
        raise ModelError(
            f"The {what} failed on {main.dtype} inputs of shape {tuple(main.shape)}: {error}\n"
            "Give inputs the shape and type that the model was trained on, with the batch axis first."
        ) from error


def output_parts(output: Any) -> list[Any]:
    if isinstance(output, Mapping):
        return [output.get("logits")]
    return list(output) if isinstance(output, tuple | list) and output else [output]


def as_rows(output: Any, rows: int) -> Tensor:
    """One part of a model's output, as N×K."""
    if not isinstance(output, Tensor) or not output.is_floating_point():
        raise OodscopeError(
            "The model must return class scores: a float tensor, a tuple that starts with one, or a "
            "dictionary with the key `logits`. Wrap it in a module that does."
        )
    if rows == 1 and output.ndim < 2:  # a trailing squeeze() also removes the batch axis
        return output.reshape(1, -1)
    if output.shape[:1] != (rows,) or output.shape[2:].numel() != 1:
        raise OodscopeError(
            f"For {rows} inputs the model returns shape {tuple(output.shape)}, but a classifier returns one row "
            "of class scores per input. Check the inputs' shape."
        )
    return output.reshape(rows, -1)
