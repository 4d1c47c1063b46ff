"""Adding classes to a fitted guard."""

from functools import partial

import numpy as np
import pytest
import torch
from command import run
from hypothesis import given
from hypothesis import strategies as st
from synthetic import assert_same_findings, tickets

import oodscope
from oodscope import Features, OodscopeError
from oodscope.stats.moments import Gaussians

NAMES = np.array(["ant", "bee", "cat", "dog", "eel", "fox"])


def animals(rows, *classes, seed):
    """Embeddings and their names. The classes past the third are wider."""
    labels = np.resize(classes, rows)
    noise = np.random.default_rng(seed).normal(size=(rows, 24)) * np.where(labels < 3, 1, 1.3)[:, None]
    return (9 * np.eye(24)[labels] + noise).astype(np.float32), NAMES[labels]


@pytest.fixture
def zoo():
    return oodscope.fit(None, animals(450, 0, 1, 2, seed=0), animals(600, 0, 1, 2, seed=1))


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 9)), min_size=2, max_size=6), st.sampled_from([0, 1e4]))
def test_adding_rows_one_class_at_a_time_is_a_full_refit(parts, offset):
    rows = [offset + label + torch.randn(count, 3, dtype=torch.float64) for label, count in parts]
    labels = [torch.full((count,), label) for label, count in parts]
    gaussians = Gaussians.of(rows[0], labels[0])
    for more in zip(rows[1:], labels[1:], strict=True):
        gaussians = Gaussians.restore(gaussians.export()).including(*more)
    rows, (present, index) = torch.cat(rows), torch.cat(labels).unique(return_inverse=True)
    means = torch.stack([rows[index == each].mean(dim=0) for each in range(len(present))])
    assert torch.equal(gaussians.labels, present)
    torch.testing.assert_close(gaussians.means, means, rtol=0, atol=1e-10)
    torch.testing.assert_close(gaussians.covariance, (rows - means[index]).T.cov(correction=0), rtol=0, atol=1e-9)


def test_a_guards_statistics_match_a_refit_through_saving(zoo, tmp_path):
    parts = [animals(450, 0, 1, 2, seed=0), animals(7, 3, seed=2), animals(30, 4, seed=3), animals(5, 3, seed=4)]
    for rows, names in parts[1:]:
        zoo.add_class(names[0], rows).save(tmp_path / "g")
        zoo = oodscope.load(tmp_path / "g")
    refit = oodscope.fit(None, tuple(map(np.concatenate, zip(*parts, strict=True))), animals(99, 0, 1, 2, seed=1))
    assert zoo.classes == refit.classes == tuple(NAMES[:5])
    torch.testing.assert_close(zoo.additions.gaussians.export(), refit.additions.gaussians.export(), rtol=0, atol=1e-10)


def test_the_class_is_labelled_and_known_and_nothing_else_changes(zoo, tmp_path):
    rows, names = animals(1500, 0, 1, 2, 3, 5, seed=9)
    before = zoo.check(rows)
    after = zoo.add_class("dog", animals(8, 3, seed=2)[0]).check(rows)
    dogs = names == "dog"
    assert (before.verdict[dogs] == "novel").mean() > 0.95
    assert ((after.label == "dog") & (after.verdict == "known"))[dogs].mean() > 0.9
    assert np.array_equal(after.prediction, before.prediction)
    assert np.array_equal(after.verdict == "novel", after.p_value <= 0.05)
    assert_same_findings(after[~dogs], before[~dogs])
    assert "NOT yet covered" in str(zoo) and "8 feature rows of added classes" in str(zoo)
    zoo.save(tmp_path / "g")
    assert_same_findings(oodscope.load(tmp_path / "g").check(rows, batch_size=97), after)
    evaluation = oodscope.evaluate(zoo, (rows[names != "fox"], names[names != "fox"]), novel=rows[names == "fox"])
    assert evaluation.sets["known"].outcome.accuracy["all"] > 0.97 and evaluation.classic.sets["novel"].auroc > 0.97


def test_the_class_does_not_vouch_for_wild_or_invalid_inputs(zoo):
    rows = animals(3, 3, seed=5)[0] * np.array([[1e3], [1e30], [np.nan]], dtype=np.float32)
    found = zoo.add_class("dog", animals(8, 3, seed=2)[0]).check(rows)
    assert found.verdict.tolist() == ["novel", "novel", "invalid"] and "dog" not in found.label


def test_the_promise_covers_the_class_once_it_has_enough_held_out_rows(zoo):
    test = animals(1000, 3, seed=9)[0]
    zoo.add_class("dog", animals(8, 3, seed=2), holdout=animals(18, 3, seed=3))
    assert "dog (18): NOT yet covered" in str(zoo)
    scores, rates = zoo.calibration.scores, []
    for seed in range(10, 50):
        rates.append((zoo.recalibrate(animals(39, 3, seed=seed)).check(test).verdict == "novel").mean())
    assert 0.03 < np.mean(rates) < 0.065
    assert "dog: covered" in str(zoo) and zoo.calibration.scores is scores
    assert "NOT yet covered" in str(zoo.recalibrate(false_alarm=0.01))


def test_rows_that_fit_a_class_never_set_its_threshold(zoo):
    dogs = animals(60, 3, seed=2)
    (added,) = zoo.add_class("dog", dogs).additions.classes
    assert len(added.examples) == len(added.held) == zoo.additions.gaussians.counts[-1] == 30
    mixed = tuple(map(np.concatenate, zip(dogs, animals(90, 0, 1, 2, seed=7), strict=True)))
    assert len(zoo.recalibrate(mixed).additions.classes[0].held) == 30 and len(zoo.calibration.scores) == 90


@pytest.mark.parametrize(
    ("name", "examples", "message"),
    [
        ("dog", animals(0, 3, seed=2)[0], "class `dog` is empty"),
        ("dog", animals(1, 3, seed=2)[0], "`dog` has 1 distinct"),
        ("dog", animals(1, 3, seed=2)[0].repeat(9, axis=0), "`dog` has 1 distinct"),
        ("dog", animals(450, 0, 1, 2, seed=0)[0], "`dog` has 0 distinct"),
        ("dog", animals(9, 4, 5, seed=2), "several labels .eel, fox"),
        ("dog", np.full((5, 24), np.nan), "class `dog`, input 0 holds NaN"),
        ("dog", np.eye(5), "another shape"),
        ("Cat", animals(9, 3, seed=2)[0], "classifier's class `cat`"),
        (" ", animals(9, 3, seed=2)[0], "needs a name"),
    ],
)
def test_bad_classes_are_refused_and_change_nothing(name, examples, message, zoo):
    before, used = str(zoo), zoo.used.set_aside
    with pytest.raises(OodscopeError, match=message):
        zoo.add_class(name, examples)
    assert str(zoo) == before and zoo.used.set_aside is used


def test_recalibrating_keeps_what_it_cannot_replace(zoo):
    examples, held = animals(8, 3, seed=2), animals(100, 3, seed=3)
    zoo.add_class("dog", examples, held)
    for more in (animals(3, 3, seed=4), (held[0][:5], held[1][:5])):
        assert len(zoo.recalibrate(more).additions.classes[0].held) == 103
    with pytest.raises(OodscopeError, match="needs labels"):
        zoo.recalibrate(animals(200, 0, 1, 2, 3, seed=5)[0])
    with pytest.raises(OodscopeError, match="examples that the class was added from"):
        zoo.recalibrate(examples)


def test_a_number_names_an_added_class_and_is_not_its_position(zoo):
    zoo.add_class(7, animals(9, 3, seed=2)[0]).add_class(3, animals(9, 4, seed=3)[0])
    rows = animals(30, 0, 3, 4, seed=4)[0]
    assert zoo.added_classes == ("7", "3") and zoo.check(rows).label[:3].tolist() == ["ant", "7", "3"]
    assert oodscope.evaluate(zoo, (rows, np.resize([0, 7, 3], 30))).sets["known"].outcome.accuracy["all"] > 0.85


def test_a_models_guard_takes_no_features_where_it_must_recognise_rows(guard, model, digits, tmp_path):
    features = oodscope.extract(model, digits["train"])
    guard.save(tmp_path / "g")
    for each in (guard, oodscope.load(tmp_path / "g")):
        for use in (each.recalibrate, partial(each.add_class, "new"), partial(each.choose_cut, error_rate=0.1)):
            with pytest.raises(OodscopeError, match="must be raw inputs"):
                use(features)


def test_a_class_that_was_named_but_had_no_rows_can_be_added():
    guard = oodscope.fit(None, animals(200, 0, 2, seed=0), animals(200, 0, 2, seed=1), classes=NAMES[:3])
    guard.add_class("dog", animals(10, 3, seed=2)).add_class("BEE", animals(10, 1, seed=3))
    assert guard.classes == tuple(NAMES[:4])
    assert guard.check(animals(4, 0, 1, 2, 3, seed=4)).label.tolist() == list(NAMES[:4])
    assert "bee: covered" in str(guard.recalibrate((animals(20, 1, seed=5)[0], np.ones(20))))


def test_a_guard_without_labels_or_without_an_embedding():
    train, holdout = (animals(200, 0, 1, seed=seed)[0] for seed in (0, 1))
    guard = oodscope.fit(None, train, holdout).add_class("dog", animals(10, 3, seed=2)[0])
    assert guard.check(animals(2, 0, 3, seed=3)[0]).label.tolist() == ["", "dog"]
    with pytest.raises(OodscopeError, match="reads the embedding"):
        oodscope.fit(None, Features(logits=train), Features(logits=holdout)).add_class("dog", train)


def test_from_the_command_line_with_a_model(guard, model, digits, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, labels = digits["novel"]
    np.savez("new.npz", images=images[:80], labels=labels[:80])  # of which only the sevens are taken
    torch.save(trained, "weights.pt")
    guard.save("g")
    named = "--model", "oodscope.models.networks:demo_network", "--weights", "weights.pt"
    result = run("add-class", "g", "7", "new.npz", *named, "--out", "g")
    assert result.status == 0 and "NOT yet covered" in result.out
    added, sevens = oodscope.load("g", model), images[80:][labels[80:] == 7]
    assert (guard.check(sevens).verdict == "known").mean() < 0.3
    found = added.check(sevens)
    assert ((found.label == "7") & (found.verdict == "known")).mean() > 0.75 and found.prediction.max() < 6
    assert (added.check(digits["test"]).p_value >= guard.check(digits["test"]).p_value).all()


def test_texts_from_the_command_line_with_a_detector_tuned_on_outliers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [f"{text}{end},{topic}" for text, topic in tickets("billing", "delivery") for end in ("", " please")]
    (tmp_path / "tickets.csv").write_text("\n".join(["text,label", *lines]))
    weather, music = ([text for text, _ in tickets(topic)] for topic in ("weather", "music"))
    for name, texts in {"weather": weather[::7], "music": music[:12], "new": weather[1::7] + music[-5:]}.items():
        (tmp_path / f"{name}.txt").write_text("\n".join(texts))
    fit = "fit", "tickets.csv", "--detector", "mahalanobis-ensemble", "--out", "g"
    assert "Give outliers=" in run(*fit).err
    assert "encoder.layer." in run(*fit, "--outliers", "music.txt").out
    assert run("add-class", "g", "weather", "weather.txt", "--out", "g").status == 0
    rows = [line.split(",") for line in run("check", "g", "new.txt").out.splitlines()[1:]]
    assert sum(row[1] == "weather" and row[3] != "novel" for row in rows[:-5]) >= 9
    assert {row[3] for row in rows[-5:]} == {"novel"}
