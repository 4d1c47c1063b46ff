"""Scores for each token of a tagger and each frame of a CTC model (Hendrycks & Gimpel 2017, arXiv:1610.02136)."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oodscope.arrays import Array, as_array, as_tensor, finite_rows, widen
from oodscope.detectors import base
from oodscope.detectors.base import Detector
from oodscope.errors import OodscopeError
from oodscope.features import Features
from oodscope.metrics.mistakes import Mistakes, evaluate_confidence
from oodscope.models.borrowing import output_parts


@dataclass(frozen=True, eq=False)
class SequenceScores:
    """Sequences × positions arrays. Where `mask` is False, the prediction is −1 and the numbers are NaN."""

    prediction: Array
    """In the model's own numbering of its classes; never the blank."""
    confidence: Array
    """The largest softmax probability, uncalibrated."""
    score: Array
    """Larger where the answer is more doubtful."""
    mask: Array

    @property
    def worst(self) -> Array:
        """Each sequence's highest score; NaN for one without a scored position."""
        highest: Array = np.fmax.reduce(self.score, axis=1, initial=np.nan)
        return highest

    @property
    def mean(self) -> Array:
        """Each sequence's mean score; NaN for one without a scored position."""
        counts = self.mask.sum(axis=1)
        means: Array = self.score.sum(axis=1, where=self.mask) / np.where(counts > 0, counts, np.nan)
        return means

    def mistakes(self, labels: Any) -> Mistakes:
        """Succ/Err metrics over the scored positions. Negative labels, such as transformers' −100, are skipped."""
        truth = as_array(as_tensor(labels, "The labels"))
        if truth.shape != self.mask.shape:
            raise OodscopeError(f"The labels have shape {truth.shape}; give one a position, {self.mask.shape}.")
        judged = self.mask & (truth >= 0)
        return evaluate_confidence(self.confidence[judged], (self.prediction == truth)[judged])


def score_tokens(
    output: Any, mask: Any = None, *, lengths: Any = None, detector: str | Detector = "msp"
) -> SequenceScores:
    """Score each token of a tagger's answer.

    Args:
        output: sequences × positions × classes logits or log-probabilities, or a transformers model's output.
        mask: sequences × positions, true for the tokens to score: a tokenizer's `attention_mask`, for one.
        lengths: in place of `mask`, how many positions of each sequence, from its start, are not padding.
        detector: one that reads logits alone, by name or as an object.
    """
    logits = _logits_of(output)
    return _scored(logits, _kept(logits, mask, lengths), torch.arange(logits.shape[2]), detector)


def score_frames(
    output: Any,
    mask: Any = None,
    *,
    blank: int,
    lengths: Any = None,
    blank_frames: bool = True,
    detector: str | Detector = "msp",
) -> SequenceScores:
    """Score each frame of a CTC model's answer, with the blank left out of the softmax.

    A CTC model is sure of the blank on most frames of any sound, which would hide its doubt about the symbols.
    The arguments are those of `score_tokens`, with `mask` and `lengths` counted in output frames, and:

    Args:
        blank: the blank's class index; for a transformers model, `model.config.pad_token_id`.
        blank_frames: False skips the frames whose answer is the blank, and scores only those that write a symbol.
    """
    logits = _logits_of(output)
    classes = logits.shape[2]
    if not isinstance(blank, Integral) or not -classes <= blank < classes or classes < 3:
        raise OodscopeError(
            f"blank must be the index of one of the output's {classes} classes, and leave at least two; not {blank!r}."
        )
    kept, symbols = _kept(logits, mask, lengths), torch.arange(classes)
    if not blank_frames:
        kept = kept & ((logits.argmax(dim=2) != blank % classes) | logits.isnan().any(dim=2))
    return _scored(logits, kept, symbols[symbols != blank % classes], detector)


def _logits_of(output: Any) -> Tensor:
    is_model_output = isinstance(output, dict | tuple)
    logits = as_tensor(output_parts(output)[0] if is_model_output else output, "The output's logits")
    if logits.ndim != 3 or logits.shape[2] < 2 or not logits.is_floating_point():
        raise OodscopeError(
            f"The output is {logits.dtype} of shape {tuple(logits.shape)}. Give float logits as sequences × "
            "positions × classes, with at least two classes; for a single sequence x, pass x[None]."
        )
    return logits


def _kept(logits: Tensor, mask: Any, lengths: Any) -> Tensor:
    sequences, positions = logits.shape[:2]
    if mask is not None and lengths is not None:
        raise OodscopeError("Give either mask or lengths, not both.")
    advice = (
        f"the output has {sequences} sequences of {positions} positions. Put the sequences on the output's first "
        "axis, and for a speech model count output frames, not input samples."
    )
    if mask is not None:
        kept = as_tensor(mask, "The mask").to(logits.device)
        if kept.shape != (sequences, positions):
            raise OodscopeError(f"The mask has shape {tuple(kept.shape)}, but {advice}")
        if not ((kept == 0) | (kept == 1)).all():
            raise OodscopeError("The mask must hold 1 or True for a position to score, and 0 or False for padding.")
        return kept.bool()
    counts = torch.full((sequences,), positions) if lengths is None else as_tensor(lengths, "The lengths")
    if counts.shape != (sequences,) or counts.is_floating_point() or ((counts < 0) | (counts > positions)).any():
        raise OodscopeError(f"lengths must be one whole number a sequence, from 0 to the padded length: {advice}")
    return torch.arange(positions, device=logits.device) < counts.to(logits.device)[:, None]


def _scored(logits: Tensor, kept: Tensor, classes: Tensor, detector: str | Detector) -> SequenceScores:
    chosen = detector if isinstance(detector, Detector) else base.detector(detector)
    mask, classes = as_array(kept).copy(), classes.to(logits.device)
    prediction, confidence, score = np.full(mask.shape, -1), np.full(mask.shape, np.nan), np.full(mask.shape, np.nan)
    if mask.any():
        rows = widen(logits[kept][:, classes])
        top = rows.max(dim=1)
        if not (finite := finite_rows(top.values[:, None])).all():  # −inf below the top is a forbidden class
            sequence, position = np.argwhere(mask)[int((~finite).nonzero()[0])]
            raise OodscopeError(
                f"The logits of sequence {sequence} hold NaN or infinity at position {position}. "
                "If that is padding, give mask or lengths."
            )
        prediction[mask] = as_array(classes[top.indices])
        confidence[mask] = as_array(rows.softmax(dim=1, dtype=torch.float64).amax(dim=1))
        score[mask] = as_array(chosen.score(Features(logits=rows.clamp_min(top.values[:, None] - 1e4))))
    return SequenceScores(prediction, confidence, score, mask)
