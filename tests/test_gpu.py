import numpy as np
import pytest
import torch
from synthetic import assert_same_findings, clusters

import oodscope
from oodscope.detectors import REGISTRY
from oodscope.recipes.base import RECIPES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("name", sorted(set(REGISTRY) - {"ensemble", "mc-dropout", "vos"}))  # those need special models
def test_a_guard_moves_between_gpu_and_cpu(name, model, digits, tmp_path):
    on_cpu = oodscope.fit(model, digits["train"], digits["holdout"], name).check(digits["novel"])
    guard = oodscope.fit(model.cuda(), digits["train"], digits["holdout"], name)
    guard.save(tmp_path / "g")
    found = [guard.check(digits["novel"][0].cuda()), oodscope.load(tmp_path / "g", model).check(digits["novel"])]
    model.cpu()
    found += [guard.check(digits["novel"]), oodscope.load(tmp_path / "g", model).check(digits["novel"])]
    if name == "auto":  # rounding can change which restyled copies it learns from
        assert np.corrcoef(found[0].score, on_cpu.score)[0, 1] > 0.99
        on_cpu = found[0]
    for each in found:
        np.testing.assert_allclose(each.score, on_cpu.score, rtol=5e-3, atol=5e-3)
        assert np.mean(each.verdict == on_cpu.verdict) > 0.99


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype, model, digits, tmp_path):
    oodscope.fit(model.to("cuda", dtype), unseen=digits["holdout"]).save(tmp_path / "g")
    for device, precision in (("cuda", dtype), ("cpu", torch.float32)):
        guard = oodscope.load(tmp_path / "g", model.to(device, precision))
        assert oodscope.evaluate(guard, digits["test"], novel=digits["novel"]).classic["novel"].auroc > 0.85


def test_stored_features_on_the_gpu():
    train, holdout, fresh = (
        (f.embedding, f.labels) for f in (clusters(12_000), clusters(99, seed=1), clusters(99, seed=2))
    )
    guard = oodscope.fit(None, tuple(part.cuda() for part in train), tuple(part.cuda() for part in holdout))
    assert_same_findings(guard.check(fresh), oodscope.fit(None, train, holdout).check(fresh))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", sorted(RECIPES))
def test_every_recipe_trains(name, precision, model, digits):
    given = {"outliers": digits["novel"][0], "teacher": model}
    taken = {role: given[role] for role in RECIPES[name].takes}
    network = oodscope.network("convnet", width=16)
    trained = oodscope.train(network, digits["train"], name, epochs=8, precision=precision, device="cuda", **taken)
    assert next(trained.parameters()).is_cuda
    found = oodscope.fit(trained, digits["train"], digits["holdout"]).check(digits["test"])
    assert np.mean(found.prediction == digits["test"][1].numpy()) > 0.7
