import json
import os

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from synthetic import assert_same_findings, clusters
from torch import nn

import oodscope
from oodscope import OodscopeError
from oodscope.models.networks import demo_network


@pytest.fixture
def saved(guard, tmp_path):
    guard.save(tmp_path / "guard.safetensors")
    return tmp_path / "guard.safetensors"


def metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def test_a_loaded_guard_is_the_same_guard(model, digits, tmp_path):
    options = {"false_alarm": 0.2, "assurance": 0.9, "per_class": True, "classes": list("uvwxyz")}
    guard = oodscope.fit(model, digits["train"], digits["holdout"], preprocess=oodscope.Normalize(0, 0.9), **options)
    guard.save(tmp_path / "g")
    loaded = oodscope.load(tmp_path / "g", model)
    loaded.save(tmp_path / "g")
    assert str(loaded) == str(guard)
    assert_same_findings(oodscope.load(tmp_path / "g", model).check(digits["novel"]), guard.check(digits["novel"]))
    assert json.loads(metadata(tmp_path / "g")["content"])["classes"]["names"] == list("uvwxyz")


def test_a_guard_on_bare_embeddings_is_saved_with_its_classifier(model, tmp_path):
    rows = clusters(300)
    guard = oodscope.fit(None, unseen=(rows.embedding, rows.labels))
    guard.save(tmp_path / "g")
    assert_same_findings(oodscope.load(tmp_path / "g").check(rows.embedding), guard.check(rows.embedding))
    with pytest.raises(OodscopeError, match="stored features"):
        oodscope.load(tmp_path / "g", model)


def test_another_model_is_refused(saved, model, digits):
    with pytest.raises(OodscopeError, match="another model"):
        oodscope.load(saved, demo_network())
    with pytest.raises(OodscopeError, match="needs its model"):
        oodscope.load(saved).check(digits["test"])
    model.hidden[1] = nn.Tanh()
    with pytest.raises(OodscopeError, match="code or its preprocessing"):
        oodscope.load(saved, model)


def test_a_preprocessing_function_must_be_given_again(model, digits, tmp_path):
    guard = oodscope.fit(model, digits["train"], digits["holdout"], preprocess=torch.sqrt)
    guard.save(tmp_path / "g")
    for wrong in (None, torch.square):
        with pytest.raises(OodscopeError, match="preprocessing"):
            oodscope.load(tmp_path / "g", model, preprocess=wrong)
    loaded = oodscope.load(tmp_path / "g", model, preprocess=torch.sqrt)
    assert_same_findings(loaded.check(digits["test"]), guard.check(digits["test"]))


def test_a_half_precision_guard_opens_with_the_widened_model(model, digits, tmp_path):
    oodscope.fit(model.half(), digits["train"], digits["holdout"]).save(tmp_path / "g")
    assert (oodscope.load(tmp_path / "g", model.float()).check(digits["test"]).verdict == "known").mean() > 0.8


def test_any_truncation_or_flipped_bit_is_refused(saved):
    whole = saved.read_bytes()
    for place in [0, 5, 8, *torch.randint(len(whole), (40,)).tolist(), len(whole) - 1]:
        saved.write_bytes(whole[:place])
        with pytest.raises(OodscopeError, match="truncated"):
            oodscope.load(saved)
        saved.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        with pytest.raises(OodscopeError):
            oodscope.load(saved)


def test_a_newer_or_foreign_file_is_refused(saved, tmp_path):
    save_file(load_file(saved), tmp_path / "newer", metadata(saved) | {"format_version": "99"})
    save_file({"weight": torch.zeros(1)}, tmp_path / "weights")
    clusters(3).save(tmp_path / "features")
    cases = {
        "newer": "newer oodscope",
        "weights": "not an oodscope guard",
        "features": "features file",
        "x": "no guard",
    }
    for name, message in cases.items():
        with pytest.raises(OodscopeError, match=message):
            oodscope.load(tmp_path / name)


def test_a_failed_save_leaves_the_old_file_whole(guard, saved, monkeypatch):
    def disk_full(_):
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        guard.recalibrate(false_alarm=0.1).save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_saving_keeps_permissions_and_links(guard, saved):
    saved.chmod(0o600)
    (link := saved.with_name("latest")).symlink_to(saved)
    guard.recalibrate(false_alarm=0.1).save(link)
    assert link.is_symlink() and saved.stat().st_mode & 0o777 == 0o600 and oodscope.load(saved).false_alarm == 0.1
