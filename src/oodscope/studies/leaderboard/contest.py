"""One setting's scores, from our detectors and the peer's. Each detector's are cached on their own."""

import importlib.metadata
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

from oodscope import progress, storage
from oodscope.arrays import as_array
from oodscope.detectors import REGISTRY, Detector, detector
from oodscope.errors import OodscopeError
from oodscope.guard.findings import VERDICTS
from oodscope.guard.fitting import fit
from oodscope.models.saved import TrainedModel
from oodscope.studies.benchmarks.scoring import HOLDOUT, TRAIN, Bench, Scores, needs_guard
from oodscope.studies.cache import digest
from oodscope.studies.leaderboard import peers

AUTO = "auto"
CACHED_LAYERS = "stages"
OF_SPECIAL_MODELS = ("ensemble", "mc-dropout", "vos")
"""They would refuse every model here, but only after a pass over its training set."""
SCORING_PACKAGES = ("oodscope.detectors", "oodscope.stats", "oodscope.perturb", "oodscope.guard")


class Contest:
    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        self.left_out: dict[str, str] = {}
        """Why, by detector."""

    @property
    def reruns_model(self) -> bool:
        """A pretrained model sees each input once; only the small networks trained here are run again."""
        return isinstance(self.bench.model, TrainedModel)

    def ours(self, detectors: Mapping[str, Detector]) -> dict[str, Scores]:
        found = {}
        for label, each in detectors.items():
            try:
                found[label] = self._cached(label, [each, _code_of(each)], partial(self._our_scores, each))
            except OodscopeError as error:
                if each.name == AUTO:  # it claims to work everywhere
                    raise
                self.left_out[label] = str(error).partition(". ")[0].rstrip(".")
        return found

    def _our_scores(self, detector: Detector) -> Scores:
        bench, layers = self.bench, detector.layers_wanted()
        if detector.name in OF_SPECIAL_MODELS:
            raise OodscopeError("It needs a model that was built or trained for it")
        other_layers = bool(layers) and layers != CACHED_LAYERS
        if detector.name != AUTO and (needs_guard(detector) or other_layers):
            if not self.reruns_model:
                raise OodscopeError("It would run the model again" if bench.model else "It needs a model")
            bench = bench if needs_guard(detector) else Bench(bench.lab, bench.problem, bench.model, layers)
        return bench.scores({detector.name: detector})[detector.name]

    def verdicts(self) -> Scores:
        """Those of the default guard, as positions in `VERDICTS`."""

        def codes() -> Scores:
            verdicts = {name: found.verdict for name, found in self.bench.findings.items()}
            return {name: (each[:, None] == np.array(VERDICTS)).argmax(axis=1) for name, each in verdicts.items()}

        return self._cached("verdicts", _code_of(detector(AUTO)), codes)

    def theirs(self, library: Any) -> dict[str, Scores]:
        """`library` is the peer's package of detectors."""
        bench, features = self.bench, self.bench.features
        sources: list[tuple[Any, Mapping[str, Any]]] = [
            (peers.OnFeatures(library, features[TRAIN], features[HOLDOUT]), {n: features[n] for n in bench.tests})
        ]
        if self.reruns_model:
            inputs = {name: rows[0] for name, rows in bench.problem.pool.items()} | dict(bench.problem.novel)
            sources.append((peers.OnInputs(library, bench.model, bench.problem.train, features[TRAIN]), inputs))
        found, code = {}, [peer_version(), inspect.getsource(peers)]
        for source, sets in sources:
            for name, maker in source.makers().items():
                try:
                    found[name] = self._cached(name, code, partial(peers.scores_of, name, maker, sets))
                except (AssertionError, IndexError, RuntimeError, ValueError) as error:
                    self.left_out[name] = f"It raised {type(error).__name__}: {error}".splitlines()[0]
        return found

    @cached_property
    def _features_key(self) -> str:
        """The features stand for the model and the data."""
        return digest(self.bench.features)

    def _cached(self, label: str, code: object, compute: Callable[[], Scores]) -> Scores:
        """A score of NaN counts as the most novel."""
        with self.bench.lab.cache.slot("leaderboard", self._features_key, label, code) as path:
            if not path.exists():
                progress.say(f"Scoring {label}")
                with progress.shown(False):  # or there would be a bar for each test set
                    scores = {name: torch.tensor(values).nan_to_num(torch.inf) for name, values in compute().items()}
                storage.write_tensors(path, "scores", {}, scores)
            with storage.reading_tensors(path, "scores") as (_, saved):
                return {name: as_array(saved[name]) for name in self.bench.tests}


def peer_library() -> Any:
    """None if it is not installed."""
    return importlib.import_module("pytorch_ood.detector") if importlib.util.find_spec("pytorch_ood") else None


def peer_version() -> str:
    return importlib.metadata.version("pytorch-ood")


def _code_of(detector: Detector) -> list[str]:
    """Its module and those that it builds on. `auto` may use any detector, and the guard tunes it."""
    modules = {type(detector).__module__}
    if detector.name == AUTO:
        modules |= {fit.__module__, *(kind.__module__ for kind in REGISTRY.values())}
    unread = set(modules)
    while unread:
        unread = {name for module in unread for name in _imports(sys.modules[module])} - modules
        modules |= unread
    return [inspect.getsource(sys.modules[name]) for name in sorted(modules)]


def _imports(module: ModuleType) -> Iterator[str]:
    for value in vars(module).values():
        source = inspect.getmodule(value)
        if source is not None and source.__name__.startswith(SCORING_PACKAGES) and not hasattr(source, "__path__"):
            yield source.__name__
