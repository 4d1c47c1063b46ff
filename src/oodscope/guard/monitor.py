"""`Monitor`: an alarm for a stream that has changed, which also says how."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal, Self

import numpy as np
import torch

from oodscope import storage
from oodscope.arrays import Array
from oodscope.errors import OodscopeError
from oodscope.guard.betting import Bets, log_wealths
from oodscope.guard.calibration import Calibration
from oodscope.guard.conformal import Conformal, Promise
from oodscope.guard.findings import Findings

REMEMBERED = 2000  # the latest inputs, among which the start of a change is sought
BLOCK_ROWS = 1024
LOOK_EVERY, LONGEST_NAMING = 10, 150  # inputs after the evidence for a change is in
CLEAR = 3.0  # standard errors by which one kind must lead, to be named before that
UNUSUAL, NOVEL = 0.01, 0.05  # p-values
MOST, MUCH = 0.6, 0.45  # shares, of the unusual inputs and of all inputs


@dataclass(frozen=True)
class Alarm:
    """A change in the stream. Positions count all inputs that the monitor was given, from 0."""

    kind: Literal["style", "new classes"]
    position: int
    """Of the input that raised the alarm."""
    since: int
    """The likeliest position of the first changed input."""

    def __str__(self) -> str:
        what = "The style has changed" if self.kind == "style" else "There are inputs of new classes"
        return f"{what} since about input {self.since:,}; the alarm was raised at input {self.position:,}."


class Monitor:
    """Watches findings in their order of arrival, in constant memory. Made by `Guard.monitor`.

    Attributes:
        alarm: None, until the stream has changed; then an `Alarm`, which stays.
        inputs: how many it was given, invalid ones included.
        false_alarm: bounds the chance of ever raising the alarm on independent ordinary inputs.
    """

    def __init__(self, calibration: Calibration, false_alarm: float = 0.05, classes: Sequence[str] = ()) -> None:
        self._calibration, self._own_labels = calibration, ["", *classes]
        self.false_alarm = Promise(false_alarm).false_alarm
        self.alarm: Alarm | None = None
        self.inputs = 0
        # Scores are ranked among the whole holdout, whatever the guard promises: a class's own rows are too few.
        ordinary = [scores for scores in (calibration.scores, calibration.shift_scores) if scores is not None]
        self._rankings = [Conformal(scores, calibration.predictions, Promise()) for scores in ordinary]
        self._guard = hashlib.sha256(np.concatenate(ordinary).tobytes()).hexdigest()
        # Half of the chance is for an unusual holdout, and half for an unusual stream.
        self._bets = Bets.on(len(calibration.scores), len(ordinary), self.false_alarm / 2)
        self._recent, self._positions = np.zeros((0, len(ordinary))), np.zeros(0, np.int64)
        self._log_wealth = np.full(self._bets.log_gains(self._recent).shape[1:], -np.inf)
        self._valid = 0
        self._convinced_after: int | None = None  # valid inputs

    def update(self, found: Findings) -> Alarm | None:
        """Take the next findings of this monitor's guard, in batches of any size, and return `alarm`."""
        if not isinstance(found, Findings):
            raise OodscopeError(f"A monitor takes what `guard.check` returns, not a {type(found).__name__}.")
        valid = np.flatnonzero(found.verdict != "invalid")
        self._require_own(found[valid])
        while len(valid) and self.alarm is None:
            rows = valid[: self._rows_to_next_look()]
            signals = zip(self._rankings, (found.score, found.shift_score), strict=False)
            p_values = np.stack([each.p_values(scores[rows], found.prediction[rows]) for each, scores in signals], 1)
            valid = valid[self._take(p_values, self.inputs + rows) :]
        self.inputs += len(found)
        return self.alarm

    def finish(self) -> Alarm | None:
        """At the end of a stream: return `alarm`, raising it now for a change whose kind was still being weighed."""
        if self.alarm is None and self._convinced_after is not None:
            self.alarm = self._named(must=True)
        return self.alarm

    def _require_own(self, found: Findings) -> None:
        """This holdout must give the findings' own p-values, unless an added class has claimed the input."""
        own = self._calibration.p_values(found.score, found.shift_score, found.prediction)
        same = np.isclose(own, (found.p_value, found.shift_p_value), equal_nan=True).all(axis=0)
        if not same.all() and np.isin(found.label[~same], self._own_labels).any():
            raise OodscopeError(
                "These findings are another guard's, or this one was recalibrated between making them and the monitor. "
                "Give each guard a monitor of its own, and make a new one after `recalibrate`."
            )

    def _rows_to_next_look(self) -> int:
        if self._convinced_after is None:
            return BLOCK_ROWS
        return LOOK_EVERY - (self._valid - self._convinced_after) % LOOK_EVERY

    def _take(self, p_values: Array, positions: Array) -> int:
        """How many of the rows were taken: none beyond the one that proves a change."""
        taken = len(p_values)
        if self._convinced_after is None:
            wealths = log_wealths(self._log_wealth, self._bets.log_gains(p_values), self._valid)
            enough = np.exp(wealths.clip(max=100)).reshape(taken, -1).mean(axis=1) >= 2 / self.false_alarm
            if enough.any():
                taken = int(enough.argmax()) + 1
                self._convinced_after = self._valid + taken
            self._log_wealth = wealths[taken - 1].copy()
        self._valid += taken
        self._recent = np.concatenate([self._recent, p_values[:taken]])[-REMEMBERED:]
        self._positions = np.concatenate([self._positions, positions[:taken]])[-REMEMBERED:]
        if self._convinced_after is not None and (waited := self._valid - self._convinced_after) % LOOK_EVERY == 0:
            self.alarm = self._named(must=waited >= LONGEST_NAMING)
        return taken

    def _named(self, must: bool) -> Alarm | None:
        """A handful of inputs can prove a change, but not its kind, so this waits for a clear sign unless it `must`."""
        gains = self._bets.log_gains(self._recent).reshape(len(self._recent), -1)
        start = int(gains[::-1].cumsum(axis=0)[::-1].max(axis=1).argmax())
        sign = _sign_of_style(self._recent[start:], self._bets.limits[0]) if len(self._rankings) > 1 else -math.inf
        if abs(sign) <= CLEAR and not must:
            return None
        return Alarm("style" if sign >= 0 else "new classes", int(self._positions[-1]), int(self._positions[start]))

    def save(self, path: storage.PathLike) -> None:
        """Write the state as one small safetensors file, which holds no inputs."""
        content = {
            "guard": self._guard,
            "false_alarm": self.false_alarm,
            "inputs": self.inputs,
            "valid": self._valid,
            "convinced_after": self._convinced_after,
            "alarm": self.alarm and asdict(self.alarm),
        }
        arrays = {"log_wealth": self._log_wealth, "recent": self._recent, "positions": self._positions}
        storage.write_tensors(path, "monitor", content, {name: torch.from_numpy(each) for name, each in arrays.items()})

    def resume(self, path: storage.PathLike) -> Self:
        """Go on from a state that `save` wrote for the same guard and rate, and return this monitor."""
        with storage.reading_tensors(path, "monitor") as (content, tensors):
            if content["guard"] != self._guard:
                raise OodscopeError(
                    f"{path} is the state of another guard's monitor, or is from before a new holdout. "
                    "Use that guard, or start afresh with a new file."
                )
            if content["false_alarm"] != self.false_alarm:
                raise OodscopeError(
                    f"{path} was begun with a false-alarm chance of {content['false_alarm']}, not "
                    f"{self.false_alarm}. Ask for the same, or start afresh with a new file."
                )
            log_wealth, recent = (tensors[name].double().numpy() for name in ("log_wealth", "recent"))
            positions = tensors["positions"].long().numpy()
            inputs, valid, convinced_after = content["inputs"], content["valid"], content["convinced_after"]
            alarm = None if content["alarm"] is None else Alarm(**content["alarm"])
            counts = [inputs, valid, 0 if convinced_after is None else convinced_after]
            counts += [] if alarm is None else [alarm.position, alarm.since]
            if not (
                all(type(count) is int and 0 <= count < 2**62 for count in counts)
                and (alarm is None or alarm.kind in ("style", "new classes"))
                and log_wealth.shape == self._log_wealth.shape
                and recent.shape == (*positions.shape, len(self._rankings)) == (positions.size, len(self._rankings))
                and (log_wealth < np.inf).all()
                and (convinced_after is None or len(positions))
            ):
                raise ValueError("its parts do not fit together")
        self.alarm, self.inputs, self._valid, self._convinced_after = alarm, inputs, valid, convinced_after
        self._log_wealth, self._recent, self._positions = log_wealth, recent, positions
        return self


def _sign_of_style(p_values: Array, least: float) -> float:
    """From the p-values since the change, in standard errors; negative for new classes.

    New classes look unusual in style too, and a model takes some inputs of another style for novel. What tells
    them apart is the unusual inputs that are not novel: whether they are most of the unusual ones, or much of all.
    """
    unusual = p_values[p_values.min(axis=1) <= max(UNUSUAL, least)]
    restyled = int((unusual[:, 0] > max(NOVEL, least)).sum())
    return max(
        (restyled - share * rows) / math.sqrt(share * (1 - share) * max(1, rows))
        for share, rows in ((MOST, len(unusual)), (MUCH, len(p_values)))
    )
