"""Running a model in evaluation mode and uncompiled without changing it, which other threads would see."""

import gc
from copy import copy
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from oodscope.models.borrowing import parts_of, share_lock

HOOKS = ("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
NOT_SEARCHED = frozenset(vars(nn.Module())) - {"_forward_hooks", "_forward_pre_hooks"}
SEARCH_DEPTH = 8


def evaluated(model: nn.Module) -> nn.Module:
    """The model, or a twin that shares its weights if a part of it is in training mode or compiled.

    Compiled code ignores new hooks. A model that reaches its parts by a side road, such as a closure or a plain
    list, can have no twin: it is returned as it is, and `borrowed` switches its mode.
    """
    parts = parts_of(model)
    if not any(part.training or _is_compiled(part) for part in parts):
        return model
    if any(isinstance(part, ScriptModule) for part in parts):
        return model
    twins = {id(part): object.__new__(type(part)) for part in parts}
    held: list[Any] = []
    for part in parts:
        state = vars(twins[id(part)])
        state |= vars(part)
        state |= {name: copy(state[name]) for name in HOOKS} | {"training": False, "_compiled_call_impl": None}
        state["_modules"] = children = {name: twins.get(id(child)) for name, child in part._modules.items()}
        if "_orig_mod" in children:  # the wrapper that torch.compile returns
            state["forward"] = children["_orig_mod"]
            continue
        if getattr(getattr(state.get("forward"), "_torchdynamo_orig_callable", None), "__name__", "") == "forward":
            del state["forward"]
        held += [value for name, value in state.items() if name not in NOT_SEARCHED]
    if _may_lead_to_a_module(held):
        return model
    share_lock(model, twins[id(model)])  # they also share any list or dictionary that a pass fills
    return twins[id(model)]


def _is_compiled(part: nn.Module) -> bool:
    return part._compiled_call_impl is not None or hasattr(vars(part).get("forward"), "_torchdynamo_orig_callable")


def _may_lead_to_a_module(values: list[Any]) -> bool:
    for _ in range(SEARCH_DEPTH):
        values = list({id(value): value for value in filter(gc.is_tracked, values)}.values())
        if any(isinstance(value, nn.Module) for value in values):
            return True
        values = [each for value in values for each in _held_by(value)]
    return bool(values)


def _held_by(value: object) -> list[Any]:
    if isinstance(value, FunctionType):  # less its globals, which lead everywhere
        return [value.__closure__, value.__defaults__]
    return [] if isinstance(value, Tensor | type | ModuleType | BuiltinFunctionType) else gc.get_referents(value)
