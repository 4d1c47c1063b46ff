"""From whatever the user gives as a model to its `Adapter`."""

import importlib.util
import os
import sys
import zlib
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from oodscope import storage
from oodscope.errors import OodscopeError
from oodscope.models.adapter import Adapter
from oodscope.models.borrowing import unwrap
from oodscope.models.ensemble import Ensemble, member_files
from oodscope.models.pretrained.loading import comes_from, open_pretrained, recognise
from oodscope.models.saved import TrainedModel, load_model


def adapter_for(model: Any, preprocess: Any, device: str | None, *, plain: bool = False) -> Adapter:
    """`plain` asks for tensors to go straight to the module, whatever library it is from."""
    if files := member_files(model):
        model = Ensemble([open_model_file(file, preprocess, device) for file in files])
    if is_model_file(model):
        model = open_model_file(model, preprocess, device)
    if isinstance(model, TrainedModel | Ensemble):
        return model.adapter(preprocess)
    if isinstance(model, Adapter) and preprocess is None and not plain:
        return model
    processor = preprocess if comes_from(preprocess, "transformers") else None
    plain = plain or preprocess is not processor
    if isinstance(model, str | os.PathLike | Adapter):
        if plain or isinstance(model, Adapter):
            raise OodscopeError(
                "A pretrained model brings its own preprocessing, so it takes no other, no image size, and no "
                "detector that perturbs tensors. Leave these out, or give the model as a module."
            )
        return open_pretrained(os.fspath(model), choose_device(device))
    model = model if hasattr(model, "task") else unwrap(model)  # a transformers pipeline holds the module
    return (None if plain else recognise(model, processor)) or Adapter(unwrap(model), preprocess)


def is_model_file(model: object) -> bool:
    return isinstance(model, str | os.PathLike) and (os.path.isfile(model) or _is_safetensors(Path(model)))


def open_model_file(path: storage.PathLike, preprocess: Any, device: str | None) -> TrainedModel:
    return load_model(path, preprocess=preprocess).to(choose_device(device))


def import_name(name: str) -> Any:
    """The object named `package.module:attribute` or `path/to/file.py:attribute`."""
    module, _, attribute = name.rpartition(":")
    if not module or not attribute:
        raise OodscopeError(f"`{name}` must have the form module:callable, such as my_model:build.")
    file = Path(module).resolve() if module.endswith(".py") else None
    sys.path.insert(0, str(Path.cwd() if file is None else file.parent))
    try:
        return reduce(getattr, attribute.split("."), importlib.import_module(module) if file is None else _run(file))
    except (ImportError, AttributeError, SyntaxError, FileNotFoundError) as error:
        raise OodscopeError(
            f"Cannot import `{name}`: {error}. Run from the module's folder, or give the path of its .py file."
        ) from error


def open_model(name: str, weights: Path | None, preprocess: Any, device: str | None) -> nn.Module:
    """Call the named function or class with no arguments, and load `weights` into the result."""
    found = import_name(name)
    try:
        model = unwrap(found if isinstance(found, nn.Module) else found())
    except TypeError as error:
        raise OodscopeError(
            f"Calling `{name}` with no arguments failed: {error}. Name a function that builds the model."
        ) from error
    if weights is not None and storage.kind_of(weights) == "model":
        model = load_model(weights, model, preprocess=preprocess)
    elif weights is not None:
        try:
            model.load_state_dict(_read_weights(weights, model))
        except RuntimeError as error:
            raise OodscopeError(
                f"The weights in {weights} do not fit `{name}`. Name the model they were saved from. {error}"
            ) from error
    return model.to(choose_device(device)).eval()


def choose_device(name: str | None) -> str:
    """The named device if it works; by default a GPU, if there is one."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name)
    except (RuntimeError, AssertionError) as error:
        raise OodscopeError(f"Cannot use the device `{name}`: {error}. Try --device cpu.") from error
    return name


def _run(file: Path) -> ModuleType:
    """Under a name of its own, since two folders may each have a model.py."""
    name = f"{file.stem}_{zlib.crc32(bytes(file)):x}"
    specification = importlib.util.spec_from_file_location(name, file)
    assert specification is not None and specification.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def _read_weights(path: Path, model: nn.Module) -> dict[str, Tensor]:
    if not os.path.isfile(path):
        raise OodscopeError(f"There is no weights file at {path}. Check the path.")
    remedy = "Save the model's state_dict() with torch.save or safetensors."
    try:
        if _is_safetensors(path):
            state: Any = load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # unpickling damaged bytes can raise anything
        raise OodscopeError(f"{path} is damaged, or holds code as well as weights. {remedy}") from error
    if not isinstance(state, dict):
        raise OodscopeError(f"{path} holds a {type(state).__name__}, not named weights. {remedy}")
    for key in ("state_dict", "model_state_dict", "model"):  # a training checkpoint
        if isinstance(state.get(key), dict):
            state = state[key]
    own = model.state_dict()
    return {
        name if name in own else name.removeprefix("_orig_mod.").removeprefix("module."): tensor
        for name, tensor in state.items()
    }
