"""Whether an exported graph's outputs are those of `check`, but for rounding."""

import numpy as np
from torch import Tensor

from oodscope.arrays import Array, as_array
from oodscope.errors import OodscopeError
from oodscope.guard.findings import VERDICTS, Findings
from oodscope.guard.judging import Judge

RELATIVE = 2e-3
OF_SPREAD = 0.02  # of the holdout's middle half of scores
FLOAT32 = 1e-6


def require_parity(outputs: dict[str, Array], found: Findings, logits: Tensor | None, judge: Judge) -> None:
    """A p-value may differ by as much as rounding its score could move it, and only then the verdict."""
    calibration = judge.calibration
    slack = _slack(found.score, calibration.scores)
    shift_slack = 0 if calibration.shift_scores is None else _slack(found.shift_score, calibration.shift_scores)
    highest, lowest = (
        np.array(
            calibration.p_values(found.score + way * slack, found.shift_score + way * shift_slack, found.prediction)
        )
        for way in (-1, 1)
    )
    # An added class has steps of its own, none higher than the false-alarm rate.
    added = np.isin(found.label, () if judge.additions is None else judge.additions.names)
    p_slack = highest - lowest + added * calibration.promise.false_alarm

    def close(name: str, tolerance: Array | float) -> Array:
        expected: Array = getattr(found, name)
        return np.isclose(outputs[name], expected, FLOAT32, tolerance, equal_nan=True)

    same_p_values = close("p_value", 0) & close("shift_p_value", 0)
    agreeing = {
        "prediction": outputs["prediction"] == found.prediction,
        "label": judge.classes.labels_of(outputs.get("label", outputs["prediction"])) == found.label,
        "confidence": close("confidence", OF_SPREAD),
        "score": close("score", slack) | (added & ~same_p_values),
        "p_value": close("p_value", p_slack[0]),
        "shift_p_value": close("shift_p_value", np.nan_to_num(p_slack[1])),
        "verdict": (np.array(VERDICTS)[outputs["verdict"]] == found.verdict) | ~same_p_values,
    }
    excused = ~agreeing["prediction"] & _tied(logits)
    for name, agrees in agreeing.items():
        if len(rows := np.flatnonzero(~agrees & ~excused)):
            raise OodscopeError(
                f"The exported graph was not kept: its {name} for example {found.input[rows[0]]} differs from that of "
                f"`check` by more than rounding. The model or the `{judge.scorer.detector.name}` detector must "
                "compute the same for any batch, use no randomness, and not magnify rounding."
            )


def _slack(scores: Array, ordinary: Array) -> Array:
    slack: Array = RELATIVE * np.abs(scores) + OF_SPREAD * np.ptp(np.quantile(ordinary, [0.25, 0.75])) + FLOAT32
    return slack


def _tied(logits: Tensor | None) -> Array | bool:
    if logits is None:
        return False
    first, second = logits.topk(2, dim=1).values.T
    return as_array(first - second <= RELATIVE * first.abs() + FLOAT32)
