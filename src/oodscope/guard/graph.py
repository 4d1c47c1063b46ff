"""`check` as one function of tensors, which the ONNX exporter traces."""

from functools import reduce

import torch
from torch import Tensor, nn

from oodscope import storage
from oodscope.data.items import MASK
from oodscope.features import Features
from oodscope.guard.cut import Cut
from oodscope.guard.findings import VERDICTS
from oodscope.guard.judging import SCORES, Judge
from oodscope.guard.lookup import exact
from oodscope.guard.scorer import HIGHEST_SCORE
from oodscope.guard.traceable import with_stand_ins
from oodscope.models.adapter import Feed
from oodscope.models.extractor import Extractor
from oodscope.storage import Tensors

RAW = "inputs"
"""The name of the graph's input where the model takes one tensor."""
OUTPUTS = ("prediction", "confidence", "score", "p_value", "shift_p_value", "verdict")
KNOWN, SHIFTED, NOVEL, INVALID = map(VERDICTS.index, ("known", "shifted", "novel", "invalid"))


class Graph(nn.Module):
    """With no extractor, the inputs are stored features.

    The model is no submodule, as the exporter would swap its weights for stand-ins while it works.
    """

    def __init__(self, judge: Judge, extractor: Extractor | None, cut: Cut | None) -> None:
        super().__init__()
        self._judge, self._extractor, self._cut = judge, extractor, cut
        self._false_alarm = exact(judge.calibration.promise.false_alarm)
        self._lookups = judge.calibration.lookups(len(judge.class_order.names))
        self.outputs = (*OUTPUTS, *(["label"] if judge.vouching else []), *(["accepted"] if cut else []))

    def borrowed_modules(self) -> list[nn.Module]:
        adapter = self._extractor and self._extractor.adapter
        return [each for each in (adapter.model, adapter.preprocess) if isinstance(each, nn.Module)] if adapter else []

    def forward(self, given: Tensors) -> tuple[Tensor, ...]:
        with with_stand_ins():
            given, readable = _screened(given)
            stored, finite = _screened(self._features(given).matrices())
            found = self._findings(self._judge.scorer.complete(features_from(stored)))
        valid, false_alarm = readable & finite, self._false_alarm
        verdict = torch.where(found["shift_p_value"] <= false_alarm, SHIFTED, KNOWN)
        found["verdict"] = torch.where(valid, torch.where(found["p_value"] <= false_alarm, NOVEL, verdict), INVALID)
        if (cut := self._cut) is not None:
            eligible = found["verdict"] == KNOWN if cut.known_only else valid
            found["accepted"] = eligible & (found["confidence"] >= exact(cut.confidence))
        found |= {name: found[name].where(valid, -1) for name in ("prediction", "label") if name in found}
        numbers = {
            name: part.float().where(valid, torch.nan) for name, part in found.items() if part.is_floating_point()
        }
        return tuple(numbers.get(name, found[name]) for name in self.outputs)

    def _features(self, given: Tensors) -> Features:
        if self._extractor is None:
            return features_from(given)
        if list(given) == [RAW]:
            return self._extractor(given[RAW])
        return self._extractor.features(Feed.of(_padded_on_the_right(given)))

    def _findings(self, features: Features) -> Tensors:
        found = self._judge.measure(features, None, None)
        for name in filter(found.__contains__, SCORES):
            found[name] = found[name].double().nan_to_num(HIGHEST_SCORE).clamp(-HIGHEST_SCORE, HIGHEST_SCORE)
        missing = torch.full_like(found["score"], torch.nan)
        none = torch.full_like(found["score"], -1, dtype=torch.int64)
        found = {"prediction": none, "confidence": missing, "shift_p_value": missing} | found
        for score, p_value, lookup in zip(SCORES, ("p_value", "shift_p_value"), self._lookups, strict=False):
            found[p_value] = lookup(found[score], found["prediction"])
        vouching = self._judge.vouching
        return found if vouching is None or features.embedding is None else vouching(features.embedding, found)


def features_from(parts: Tensors) -> Features:
    return Features(parts.get("embedding"), parts.get("logits"), layers=storage.unnest("layers", parts))


def _screened(parts: Tensors) -> tuple[Tensors, Tensor]:
    """The parts with zeros for each row that holds NaN or infinity, and which rows hold none."""
    floats = {name: part for name, part in parts.items() if part.is_floating_point()}
    if not floats:
        return parts, torch.ones(len(next(iter(parts.values()))), dtype=torch.bool)
    # x − x is zero unless x is NaN or infinite, and far quicker to sum than `isfinite` is to reduce.
    finite = reduce(torch.add, ((part - part).reshape(len(part), -1).sum(dim=1) for part in floats.values())) == 0
    zeroed = {name: part.where(finite.view(-1, *[1] * (part.ndim - 1)), 0) for name, part in floats.items()}
    return parts | zeroed, finite


def _padded_on_the_right(given: Tensors) -> Tensors:
    """As `check` pads tokens, whichever side the tokenizer pads on."""
    if MASK not in given or given[MASK].ndim != 2 or "input_features" in given:
        return given
    mask = given[MASK]
    length = mask.shape[1]
    positions = torch.arange(length) + mask.int().argmax(dim=1, keepdim=True)
    positions = positions.where(positions < length, positions - length)
    return {name: part.gather(1, positions) if part.shape == mask.shape else part for name, part in given.items()}
