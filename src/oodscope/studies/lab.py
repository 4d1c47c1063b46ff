"""`Lab`: the data, trained networks and features that the studies share."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

import oodscope
from oodscope import options, progress
from oodscope.errors import OodscopeError
from oodscope.features import Features
from oodscope.models.connecting import Options, connect
from oodscope.models.networks import Network
from oodscope.models.opening import choose_device
from oodscope.models.saved import TrainedModel, load_model
from oodscope.processes import Team, is_launched
from oodscope.recipes.base import recipes_from
from oodscope.recipes.train import train
from oodscope.storage import Json
from oodscope.studies.cache import Cache
from oodscope.studies.presets import PRESETS, Task
from oodscope.studies.reader import Reader
from oodscope.studies.shelf import Labelled, Shelf


class Split(NamedTuple):
    train: Labelled
    holdout: Labelled
    """Part of the training set, but never trained on. It is the same for every seed."""
    test: Labelled


@dataclass
class Lab:
    shelf: Shelf
    preset: str = "small"
    chosen_seeds: Sequence[int] = ()
    epochs: int | None = None
    """If given, the length of every training, whatever the preset says."""
    device: str | None = None
    cache: Cache = field(default_factory=Cache)
    team: Team = field(default_factory=Team)
    """The processes that share each training and extraction. All must ask for the same, in the same order."""

    def __post_init__(self) -> None:
        options.choice(self.preset, "The preset", PRESETS)
        self.device = choose_device(self.device)
        self._splits: dict[object, Split] = {}
        self._trainings: dict[str, None] = {}
        self._preprocessing: dict[str, None] = {}

    def seeds(self, usual: int = 1) -> list[int]:
        """Those that the user chose, or else the `usual` number of them."""
        return list(dict.fromkeys(self.chosen_seeds or range(usual)))

    def task(self, name: str) -> Task:
        return PRESETS[self.preset][name]

    def split(self, task: Task) -> Split:
        key = task.train, task.form, task.holdout_share
        if key not in self._splits:
            self.shelf.require([task.train, task.test], task.form)
            images, labels = self.shelf.images(task.train, task.form)
            if labels.min() < 0:
                raise OodscopeError(f"The set {task.train} needs a class number, from 0, for each image.")
            order = torch.from_numpy(np.random.default_rng(0).permutation(len(labels)))
            held, kept = order.tensor_split([round(task.holdout_share * len(order))])
            test = self.shelf.images(task.test, task.form)
            self._splits[key] = Split((images[kept], labels[kept]), (images[held], labels[held]), test)
        return self._splits[key]

    def trained(self, task: Task, seed: int = 0, *, start: nn.Module | None = None, **changes: Any) -> TrainedModel:
        """The task's network, or a copy of `start`, trained on the task's data with `changes` to its options."""
        return self.train(start or task.network, self.split(task).train, **{**task.training, **changes}, seed=seed)

    def train(self, model: Network | nn.Module, data: Any, recipe: Any = "plain", **settings: Any) -> TrainedModel:
        """`oodscope.train` on a copy of `model`, once: the result is cached, and an interrupted run resumes."""
        recipes = recipes_from(recipe)
        settings |= {"epochs": self.epochs} if self.epochs else {}
        own = None if isinstance(model, Network) else copy.deepcopy(model)
        bare = own.network if isinstance(own, TrainedModel) else own
        shown = {name: value for name, value in settings.items() if name not in ("seed", "outliers", "teacher")}
        about = f"{'a given network' if own else model}; {' + '.join(map(repr, recipes))}; "
        self._trainings[about + ", ".join(f"{name}={value}" for name, value in shown.items())] = None
        processes = [self.team.size] if self.team.size > 1 else []  # each draws its own augmentations
        with self.cache.slot("models", model, data, recipes, settings, *processes, team=self.team) as path:
            if not path.exists():
                progress.say(f"Training {about}seed {settings.get('seed', 0)}")
                train(model if own is None else own, data, recipes, out=path, device=self.device, **settings)
            return load_model(path, bare, preprocess=settings.get("preprocess")).to(self.device)

    def reader(self, model: Any, like: Any, **extraction: Any) -> Reader:
        """For data of the same kind as `like`. The options are those of `oodscope.extract`."""
        reader = Reader(connect(model, like, Options(device=self.device, **extraction), "data"), self.cache, self.team)
        self._preprocessing[reader.preprocessing] = None
        return reader

    def features(self, model: Any, data: Any, what: str = "data", **extraction: Any) -> Features:
        """`oodscope.extract`, once, and refusing invalid inputs."""
        return self.reader(model, data, **extraction)(data, what)

    def record(self) -> Json:
        """What a report must state for its figures to be repeated."""
        sets = {
            name: {"source": source, "substitute": substitute or None, "rows": rows}
            for name, (source, substitute, rows) in self.shelf.used.items()
        }
        return {
            "preset": self.preset + (f", cut to {self.epochs} epochs" if self.epochs else ""),
            "software": f"oodscope {oodscope.__version__}, torch {torch.__version__}, on {self.device}"
            + (f", in {self.team.size} processes" if self.team.size > 1 else ""),
            "trainings": list(self._trainings),
            "preprocessing": list(self._preprocessing),
            "sets": sets,
        }


def open_lab(
    data: Path,
    download: bool,
    preset: str,
    seeds: Sequence[int],
    epochs: int | None,
    device: str | None,
    cache: Path | None,
    team: Team | None = None,
) -> Lab:
    if is_launched() and (team is None or download):
        raise OodscopeError(
            f"{'This command' if team is None else '--download'} needs a single process. Run it without the launcher."
        )
    return Lab(Shelf(data, download), preset, seeds, epochs, device, Cache(cache), team or Team())
