"""The detector contract and the registry."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, ClassVar, Literal, Protocol, Self, TypeAlias, cast, dataclass_transform

import torch
from torch import Tensor

from oodscope import storage
from oodscope.arrays import full_precision
from oodscope.errors import OodscopeError
from oodscope.features import Features, Needs
from oodscope.models.layers import Layers
from oodscope.options import choice, named, number, parse, require_options, whole_number
from oodscope.soundness import rehearse
from oodscope.stats.summary import Request, SampleOf, Summariser, Summary

REGISTRY: dict[str, type["Detector"]] = {}

Negatives: TypeAlias = Literal["unused", "optional", "required"]


class Supplied(Protocol):
    """`Features` as `_score` sees them: the parts that the detector needs are there."""

    @property
    def logits(self) -> Tensor: ...
    @property
    def embedding(self) -> Tensor: ...
    @property
    def unit_embedding(self) -> Tensor: ...
    @property
    def style(self) -> Tensor: ...
    @property
    def levels(self) -> dict[str, Tensor]: ...


def fitted(*, init: Literal[False] = False) -> Any:
    """Declare a tensor that `_fit` sets. It is saved, loaded and moved with the detector."""
    return dataclasses.field(init=init, repr=False, default=None, metadata={"fitted": True})


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(fitted,))
class Detector:
    """A score that is larger for inputs unlike the training data.

    A subclass gives its name and needs as class arguments, its options and fitted tensors as fields, and
    implements `_score`. One that learns also implements `requests` and `_fit`.
    """

    name: ClassVar[str]
    needs: ClassVar[Needs]
    negatives: ClassVar[Negatives] = "unused"
    """Whether it is tuned against the user's outliers. If "required" and there are none, FGSM copies stand in."""

    also_holds: ClassVar[str] = ""
    """What else of the training data a saved detector reveals, in words."""

    reruns_model: ClassVar[bool] = False
    """Whether it scores raw inputs, as a `ModelDetector` does."""

    def __init_subclass__(cls, name: str | None = None, needs: Needs | None = None) -> None:
        dataclasses.dataclass(cls, kw_only=True, eq=False)
        if needs is not None:
            cls.needs = needs
        if name is not None:
            if REGISTRY.get(name, cls).__module__ != cls.__module__:
                raise OodscopeError(f"A detector is already named `{name}`. Choose another name.")
            cls.name = name
            REGISTRY[name] = cls

    def __post_init__(self) -> None:
        self.members: list[Detector] = []  # the detectors that this one is built from
        self._widths: dict[str, int] | None = None
        self._check_options()

    def _check_options(self) -> None:
        """Raise if an option is out of range."""

    def needs_of(self, available: Needs) -> Needs:
        """What this detector reads, from features that have the `available` parts."""
        return self.needs

    def requests(self, available: Needs) -> list[Request]:
        """The statistics of the training data that `_fit` reads."""
        return []

    def _fit(self, summary: Summary) -> None:
        """Set the fitted tensors."""

    def _derive(self) -> None:
        """Work out from the fitted tensors what is not saved. It is called whenever they are set or moved."""

    def _score(self, features: Supplied) -> Tensor:
        """A pure tensor function, which `torch.export` can trace for any number of rows."""
        raise NotImplementedError

    def tune(self, ordinary: Features, negatives: Features | None = None) -> None:
        """Adjust to ordinary rows that the model never saw, and to rows that should score higher.

        A guard sets holdout rows aside if this is overridden.
        """

    @property
    def tunes_without_negatives(self) -> bool:
        return self.negatives == "unused" and type(self).tune is not Detector.tune

    def layers_wanted(self) -> Layers:
        """The inner layers that a guard should tap, for `Features.levels`."""
        return ()

    def rows_held(self) -> int:
        """How many feature rows of the training data the fitted detector keeps, and so shares when saved."""
        return sum(member.rows_held() for member in self.members)

    def fit(self, features: Features) -> Self:
        """Learn from in-distribution features, and return this detector."""
        fit_together([self], features)
        return self

    def score(self, features: Features) -> Tensor:
        """One score a row, larger for out-of-distribution inputs, on the features' device."""
        self._require_fitted()
        features = self._readable(features)
        home = features.main.device
        if (like := self._like) is not None:
            features = features.to(like.device, like.dtype)
        with full_precision():
            if torch.compiler.is_compiling() or features.main.shape[0] == 1:
                scores = self._score(cast(Supplied, features))
            else:
                scores = self._score_in_chunks(features)
        return scores if scores.device == home else scores.to(home)

    def _score_in_chunks(self, features: Features) -> Tensor:
        """Products with large matrices want long chunks; on a CPU, other work wants ones that stay in cache."""
        values = 2**19 if features.main.is_cpu and self._numbers_held() <= 2**19 else 2**22
        step = max(1, values // max(features.widths.values()))
        if len(features) <= step:
            return self._score(cast(Supplied, features))
        return torch.cat([self._score(cast(Supplied, chunk)) for chunk in features.split(step)])

    def _numbers_held(self) -> int:
        own = sum(tensor.numel() for tensor in self.tensors().values() if tensor is not None)
        return own + sum(member._numbers_held() for member in self.members)

    @property
    def _like(self) -> Tensor | None:
        """A fitted tensor, whose device and precision the features are brought to."""
        names = self._fields(fitted=True)
        return getattr(self, names[0]) if names else None

    def _readable(self, features: Features) -> Features:
        """The parts that this detector reads, checked against those it was fitted on."""
        _require_features(features)
        if self._widths is None:
            self.require(features.parts)
            return features.only(self.needs)
        return features.matching(self._widths, f"`{self.name}` detector")

    def require(self, available: Needs) -> None:
        if (needed := self.needs_of(available)) not in available:
            missing = needed & ~available
            remedy = (
                "It runs the model again: use it through oodscope.fit, with a model and raw inputs."
                if Needs.GRADIENTS in missing
                else "Add that to the features, or choose a detector that does without."
            )
            raise OodscopeError(f"The `{self.name}` detector needs {missing}, which is missing. {remedy}")

    def learn(self, summary: Summary) -> Self:
        """Fit from statistics that meet this detector's `requests`."""
        needed = summary.example.only(self.needs_of(summary.example.parts))
        self._widths = None
        with torch.no_grad(), full_precision():
            self._fit(summary)
        like = needed.main
        self._widths = needed.widths
        return self.to(like.device, like.dtype)

    def _require_fitted(self) -> None:
        if self._widths is None and self._fields(fitted=True):
            raise OodscopeError(f"The `{self.name}` detector is not fitted yet. Call fit(features) first.")

    @classmethod
    @cache
    def _fields(cls, fitted: bool) -> list[str]:
        fields = dataclasses.fields(cast(Any, cls))
        return [field.name for field in fields if field.metadata.get("fitted", False) == fitted]

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._fields(fitted=False)}

    def tensors(self) -> storage.Tensors:
        return {name: getattr(self, name) for name in self._fields(fitted=True)}

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        """Move the fitted tensors; scoring happens where they are."""
        if self._widths is not None:
            for name, tensor in self.tensors().items():
                if tensor is not None:  # one that `fit_inputs` sets comes later
                    setattr(self, name, tensor.to(device, dtype).contiguous())
            self._derive()
        for member in self.members:
            member.to(device, dtype)
        return self

    def export(self) -> tuple[storage.Json, storage.Tensors]:
        self._require_fitted()
        if REGISTRY.get(getattr(self, "name", "")) is not type(self):
            raise OodscopeError(f"To be saved, {type(self).__name__} needs a name of its own: give it name=.")
        members, tensors = [], self.tensors()
        for index, member in enumerate(self.members):
            content, member_tensors = member.export()
            members.append(content)
            tensors |= storage.nest(str(index), member_tensors)
        return {"name": self.name, "options": self.options, "widths": self._widths, "members": members}, tensors

    @staticmethod
    def restore(content: storage.Json, tensors: storage.Tensors) -> "Detector":
        restored = detector(content["name"], **content["options"])
        tensors = restored._upgraded(tensors)
        for name in restored._fields(fitted=True):
            setattr(restored, name, tensors[name])
        restored._widths = content["widths"]
        restored.members = [
            Detector.restore(member, storage.unnest(str(index), tensors))
            for index, member in enumerate(content["members"])
        ]
        restored._derive()
        return restored

    def _upgraded(self, tensors: storage.Tensors) -> storage.Tensors:
        """A file's tensors, with any that it was saved without."""
        return tensors

    def save(self, path: storage.PathLike) -> None:
        storage.write_tensors(path, "detector", *self.export())

    @staticmethod
    def load(path: storage.PathLike) -> "Detector":
        """Open a saved detector, on the CPU."""
        with storage.reading_tensors(path, "detector") as (content, tensors):
            restored = Detector.restore(content, tensors)
            if restored._widths is not None and not restored.reruns_model:
                rehearse(restored.score, restored._widths)
            return restored

    def _require_number(self, option: str, least: float, most: float = math.inf, whole: bool = False) -> None:
        """Check an option, unless it is None and that is its default; store it as a plain number."""
        value = getattr(self, option)
        if value is None and getattr(type(self), option) is None:
            return
        setattr(self, option, (whole_number if whole else number)(value, f"`{option}` of `{self.name}`", least, most))

    def _require_choice(self, option: str, choices: Iterable[object]) -> None:
        choice(getattr(self, option), f"`{option}` of `{self.name}`", choices)


def detector(name: str, **options: Any) -> Detector:
    """The detector of that name, not yet fitted. `oodscope detectors` lists the names and options."""
    kind = named(REGISTRY, name, "detector")
    require_options(kind, options, f"`{kind.name}` detector")
    return kind(**options)


def detector_from(text: str) -> Detector:
    """From a name with any options, such as `knn,k=10`."""
    name, options = parse(text)
    return detector(name, **options)


def fit_together(detectors: Iterable[Detector | str], features: Features) -> list[Detector]:
    """Fit several detectors in one pass over the features, computing each shared statistic once, and return them.

    Each is a detector, which is fitted in place, or a name with any options, such as `"knn,k=10"`.
    """
    _require_features(features)
    if isinstance(detectors, str):
        raise OodscopeError(f"fit_together takes a list of detectors, such as [{detectors!r}].")
    chosen = [each if isinstance(each, Detector) else detector_from(str(each)) for each in detectors]
    requests = _requests_of(chosen, features.parts)
    if not (finite := features.finite()).all():
        raise OodscopeError(
            f"Row {int((~finite).nonzero()[0])} of the features holds NaN or infinity. Mend or remove such rows."
        )
    # A sample with room for every row needs no copy, since no detector changes or keeps its sample.
    whole = {r: features.only(r.parts) for r in requests if isinstance(r, SampleOf) and r.size >= len(features)}
    summariser = Summariser(request for request in requests if request not in whole)
    summariser.update(features)
    summary = summariser.finish()
    summary.samples |= whole
    return [each.learn(summary) for each in chosen]


def summariser_for(detectors: Sequence[Detector], available: Needs, also: Iterable[Request] = ()) -> Summariser:
    return Summariser([*also, *_requests_of(detectors, available)])


def _requests_of(detectors: Sequence[Detector], available: Needs) -> list[Request]:
    for each in detectors:
        each.require(available)
    return [request for each in detectors for request in each.requests(available)]


def _require_features(features: object) -> None:
    if not isinstance(features, Features):
        raise OodscopeError(
            f"A detector takes Features, not a {type(features).__name__}. "
            "Wrap arrays as Features(embedding=...) or Features(logits=...)."
        )
