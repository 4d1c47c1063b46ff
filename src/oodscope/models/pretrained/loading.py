"""Recognising pretrained model objects, and opening them by hub name or folder. No remote code is ever run."""

import importlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from oodscope.errors import OodscopeError
from oodscope.models.pretrained.base import Pretrained
from oodscope.models.pretrained.sentence_models import Sentences
from oodscope.models.pretrained.timm_models import Timm
from oodscope.models.pretrained.transformers_models import Transformers, is_classifier

DEFAULT_ENCODERS = {
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "image": "facebook/dinov2-small",
    "audio": "openai/whisper-tiny",
}
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def comes_from(thing: object, library: str) -> bool:
    return any(kind.__module__.partition(".")[0] == library for kind in type(thing).__mro__)


def recognise(model: Any, processor: Any = None) -> Pretrained | None:
    """The adapter for a model or pipeline of one of the three libraries."""
    if comes_from(model, "sentence_transformers"):
        return Sentences(model)
    if comes_from(model, "transformers") and hasattr(model, "task"):
        own = (getattr(model, name, None) for name in ("image_processor", "feature_extractor", "tokenizer"))
        return Transformers(model.model, next((each for each in own if each is not None), None))
    if comes_from(model, "transformers") and hasattr(model, "main_input_name"):
        return Transformers(model, processor)
    return Timm(model) if comes_from(model, "timm") and hasattr(model, "pretrained_cfg") else None


def open_pretrained(name: str, device: str, *, trusted: bool = True) -> Pretrained:
    """A name that is not `trusted` comes from a guard file, and may only be a hub model in safetensors."""
    local = Path(name).is_dir()
    if not (local and trusted) and (local or not HUB_NAME.fullmatch(name)):
        raise OodscopeError(f"`{name}` is not a model's folder, a hub name or module:callable. Give one with --model.")
    _library("transformers")
    try:
        with _quiet(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # layers that the checkpoint lacks must come out the same
            if not trusted and not any(_file(name, f"model.safetensors{end}") for end in ("", ".index.json")):
                raise OSError("its weights are out of reach or not in safetensors; name it with --model to use them")
            adapter = _opened(name, local)
    except OodscopeError:
        raise
    except (OSError, ValueError, RuntimeError, KeyError, AttributeError, SafetensorError) as error:
        raise OodscopeError(
            f"Cannot open the model `{name}`: {error}\nCheck the name and the connection to huggingface.co, or "
            "download the model and give its folder."
        ) from error
    adapter.hub_name = None if local else name
    adapter.model.to(device).eval()
    return adapter


def _opened(name: str, local: bool) -> Pretrained:
    config_file = _file(name, "config.json")
    config = json.loads(config_file.read_text(encoding="utf-8")) if config_file else {}
    architecture = next(iter(config.get("architectures") or ()), "")
    if "architecture" in config and "model_type" not in config:
        return Timm(_library("timm").create_model(f"{'local-dir' if local else 'hf-hub'}:{name}", pretrained=True))
    if not is_classifier(architecture) and _file(name, "modules.json"):
        return Sentences(_library("sentence_transformers").SentenceTransformer(name, device="cpu"))
    if not config:
        raise OSError("no config.json was found for it")
    transformers = _library("transformers")
    loader = getattr(transformers, architecture) if is_classifier(architecture) else transformers.AutoModel
    return Transformers(loader.from_pretrained(name, trust_remote_code=False), origin=name)


def _file(name: str, filename: str) -> Path | None:
    if Path(name).is_dir():
        return Path(name, filename) if Path(name, filename).is_file() else None
    hub = _library("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(name, filename))
    except hub.errors.EntryNotFoundError:
        return None


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise OodscopeError(
            f'Pretrained models need {name}. Install the extra, with pip install ".[pretrained]" in the checkout.'
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Loading reports unused layers at length, though dropping a head or a decoder is intended here."""
    logging = _library("transformers").logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
