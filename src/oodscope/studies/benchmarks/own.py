"""A user's own benchmark, from a TOML file."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from oodscope import options
from oodscope.data.batches import Table
from oodscope.data.image_lists import is_image_list, read_image_list
from oodscope.data.text import lines_of
from oodscope.errors import OodscopeError
from oodscope.models.networks import Network, network_from
from oodscope.models.normalize import Normalize
from oodscope.models.opening import adapter_for, is_model_file, open_model, open_model_file
from oodscope.studies.benchmarks.problem import KNOWN, Problem
from oodscope.studies.presets import fine_tuning
from oodscope.training.augment import Augment
from oodscope.training.hardware import own_randomness
from oodscope.training.settings import Settings

TEXTS = ("title", "note", "model", "weights", "train", "holdout", "known", "outliers", "root", "input_column")
TEXTS_OF_MODEL = ("embedding_layer", "style_layer")
KEYS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys((*TEXTS, "label_column", *TEXTS_OF_MODEL), str),
    **dict.fromkeys(("shifted", "novel", "training"), dict),
    **dict.fromkeys(("mean", "std"), (int, float, list)),
    "image_size": (int, list),
}
TRAINING_KEYS = (*(field.name for field in fields(Settings) if field.name != "seed"), "shift", "flip")


def from_file(path: Path, device: str | None) -> Problem:
    """Paths in the file are relative to its folder."""
    spec = _Spec(path, _content(path))
    pool = {KNOWN: spec.data(spec.required("known"))} | dict(spec.sets(spec.content.get("shifted", {})))
    novel = dict(spec.sets(spec.required("novel"), labelled=False))
    if not novel or KNOWN in spec.content.get("shifted", {}) or pool.keys() & novel.keys():
        raise OodscopeError(f"{path} needs at least one set under [novel], and a name of its own for each set.")
    train, holdout = spec.data(spec.required("train")), spec.data(spec.content.get("holdout"))
    outliers = spec.data(spec.content.get("outliers"), labelled=False)
    model, training = spec.model(device), spec.training()
    if isinstance(model, Network) and training is None:
        training = {}
    title, note = spec.content.get("title", path.stem), spec.content.get("note", "")
    tuning, record = fine_tuning((training or {}).get("epochs")), {"benchmark_file": spec.content}
    return Problem(
        title, note, train, holdout, pool, novel, model, training, tuning, spec.extraction(), None, outliers, record
    )


def _content(path: Path) -> dict[str, Any]:
    text = "".join(lines_of(path, None))
    try:
        content = {key.lower(): value for key, value in tomllib.loads(text).items()}
    except (ValueError, RecursionError) as error:
        raise OodscopeError(f'{path} is not valid TOML: {error}. Write lines such as train = "data/train".') from error
    for key, value in content.items():
        if not isinstance(value, KEYS[options.choice(key, f"Each key of {path}", KEYS)]):
            raise OodscopeError(f"In {path}, `{key}` cannot be {value!r}. See the example in the manual.")
    return content


@dataclass(frozen=True)
class _Spec:
    path: Path
    content: dict[str, Any]

    def required(self, key: str) -> Any:
        if key not in self.content:
            raise OodscopeError(f"{self.path} lacks `{key}`. A benchmark needs train, known and a [novel] table.")
        return self.content[key]

    def place(self, name: str) -> Path:
        return self.path.parent / os.path.expanduser(name)

    def sets(self, table: Mapping[str, Any], labelled: bool = True, group: str = "") -> Iterator[tuple[str, Any]]:
        """A nested table, such as [novel.near], is a group."""
        for name, value in table.items():
            if isinstance(value, dict):
                yield from self.sets(value, labelled, f"{group}{name}/")
            else:
                yield group + name, self.data(str(value), labelled)

    def data(self, name: str | None, labelled: bool = True) -> Any:
        if name is None:
            return None
        if not os.path.exists(place := self.place(name)):
            raise OodscopeError(f"{self.path} names {place}, which does not exist. Check the path.")
        if not is_image_list(place):
            return Table(
                place, self.content.get("input_column"), self.content.get("label_column") if labelled else False
            )
        files, labels = read_image_list(place, self.place(self.content["root"]) if "root" in self.content else None)
        return (files, labels) if labelled and labels.max() >= 0 else files

    def model(self, device: str | None) -> Any:
        name, weights = self.content.get("model"), self.content.get("weights")
        if name is not None and ":" in name and not os.path.exists(self.place(name)):
            module, _, attribute = name.rpartition(":")
            file = self.place(module.removesuffix(".py") + ".py")
            with own_randomness(0):
                code = f"{file if os.path.isfile(file) else module}:{attribute}"
                return open_model(code, weights and self.place(weights), None, device)
        if weights is not None:
            raise OodscopeError(
                f'In {self.path}, `weights` needs model = "MODULE:CALLABLE". Add that, or leave it out.'
            )
        if name is None:
            return None
        if is_model_file(self.place(name)):
            return open_model_file(self.place(name), None, device)
        if (reference := network_from(name)) is not None:
            return reference
        return adapter_for(str(self.place(name)) if os.path.isdir(self.place(name)) else name, None, device)

    def training(self) -> dict[str, Any] | None:
        if "training" not in self.content:
            return None
        table = {
            options.choice(key, "Each key of [training]", TRAINING_KEYS): value
            for key, value in self.content["training"].items()
        }
        augment = Augment(table.pop("shift", 0), table.pop("flip", False))
        Settings(**table)
        return table | ({} if augment == Augment() else {"augment": augment})

    def extraction(self) -> dict[str, Any]:
        chosen = {key: self.content[key] for key in (*TEXTS_OF_MODEL, "image_size") if key in self.content}
        if isinstance(size := chosen.get("image_size"), list):
            chosen["image_size"] = tuple(options.whole_number(side, "image_size", 1) for side in size)
        if "mean" in self.content or "std" in self.content:
            chosen["preprocess"] = Normalize(self.content.get("mean", 0), self.content.get("std", 1))
        return chosen
