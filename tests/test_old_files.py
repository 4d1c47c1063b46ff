"""Files saved in format version 1, with the findings that they gave then. Never save these fixtures again.

`images` guards a thin ResNet-18 on four of scikit-learn's digits. `embeddings` has toy clusters and an added class.
"""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from synthetic import assert_same_findings

import oodscope

FIXTURES = Path(__file__).parent / "fixtures" / "format-1"


@pytest.mark.parametrize(
    ("name", "classes", "verdicts"),
    [("images", "0123", {"known", "shifted", "novel", "invalid"}), ("embeddings", "abcde", {"known", "novel"})],
)
def test_an_old_guard_gives_its_old_findings_also_once_saved_again(name, classes, verdicts, tmp_path):
    model = oodscope.load_model(FIXTURES / "model.safetensors") if name == "images" else None
    expected = SimpleNamespace(**np.load(FIXTURES / f"{name}-findings.npz"))
    old = oodscope.load(FIXTURES / f"{name}.safetensors", model)
    old.save(tmp_path / "again")
    for guard in (old, oodscope.load(tmp_path / "again", model)):
        found = guard.check(expected.inputs)
        assert_same_findings(found, expected)
        np.testing.assert_allclose(found.shift_score, expected.shift_score, rtol=1e-3, atol=1e-3)
        assert set(found.verdict) == verdicts and guard.classes == tuple(classes)
        assert "at most 5% of fresh ordinary inputs" in str(guard)


def test_an_old_guard_takes_a_new_rate_and_a_new_class():
    guard = oodscope.load(FIXTURES / "embeddings.safetensors")
    expected = np.load(FIXTURES / "embeddings-findings.npz")
    found = guard.recalibrate(false_alarm=0.2).check(expected["inputs"])
    np.testing.assert_array_equal(found.verdict == "novel", expected["p_value"] <= 0.2)
    far = np.random.default_rng(0).normal(20, 1, (60, 8)).astype(np.float32)
    assert (guard.add_class("far", far[:40]).check(far[40:]).label == "far").mean() > 0.5
