"""The detectors that are tuned against negatives, and the tuning itself."""

import numpy as np
import pytest
import torch
from command import run
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression
from synthetic import clusters
from torch import nn

import oodscope
from oodscope import Features, Needs, OodscopeError
from oodscope.data.hashing import row_hashes
from oodscope.detectors import ModelDetector, mahalanobis_ensemble
from oodscope.stats import weighing
from oodscope.stats.weighing import Weighing


def layered(rows, seed=0, shift=0):
    """Two inner layers and an embedding, of which only the second layer shows the shift."""
    random, labels = np.random.default_rng(seed), np.arange(rows) % 3
    low, high, embedding = (random.normal(size=(rows, width)) + 3 * np.eye(width)[labels] for width in (3, 4, 5))
    layers = {"style": random.normal(size=(rows, 2)), "low": low, "high": high + shift}
    return Features(embedding, embedding[:, :3], labels, layers=layers)


def distances(train, labels, rows):
    means = torch.stack([train[labels == label].mean(dim=0) for label in labels.unique()])
    precision = torch.linalg.inv((train - means[labels]).T.cov(correction=0))
    return (((rows[:, None] - means) @ precision) * (rows[:, None] - means)).sum(dim=2).amin(dim=1)


def test_weighing_is_logistic_regression(monkeypatch):
    monkeypatch.setattr(weighing, "PENALTIES", (0.01,))
    ordinary = torch.randn(200, 3).double() * torch.tensor([1, 100, 0.01])
    negatives = (torch.randn(100, 3).double() + torch.tensor([1, -1, 0.5])) * torch.tensor([1, 100, 0.01])
    centres, spreads = weighing.centres_and_spreads(ordinary)
    rows, kinds = (torch.cat([ordinary, negatives]) - centres) / spreads, np.repeat([0, 1], [200, 100])
    expected = LogisticRegression(C=1 / (0.01 * 300), class_weight="balanced", tol=1e-8).fit(rows, kinds).coef_[0]
    np.testing.assert_allclose(Weighing.against(ordinary, negatives, True).weights * spreads, expected, atol=2e-3)
    assert Weighing.against(ordinary, negatives, False).weights.sign().tolist() == [1, 0, 1]


def test_the_ensemble_weighs_each_layers_distance():
    train, known, novel = layered(600), layered(200, 1), layered(200, 2, shift=2)
    fitted = oodscope.detector("mahalanobis-ensemble").fit(train)
    untuned = oodscope.evaluate_scores(fitted.score(known), fitted.score(novel)).auroc
    fitted.tune(layered(200, 3), layered(200, 4, shift=2))
    each = [distances(train.levels[name], train.labels, rows) for name, rows in novel.levels.items()]
    expected = (torch.stack(each, dim=1) - fitted.centres) @ fitted.weights
    torch.testing.assert_close(fitted.score(novel), expected, rtol=1e-4, atol=1e-4)
    assert fitted.weights[1] > 5 * fitted.weights[[0, 2]].max()
    assert oodscope.evaluate_scores(fitted.score(known), fitted.score(novel)).auroc > untuned + 0.02


def test_local_dimension_by_hand():
    fitted = oodscope.detector("lid", k=3).fit(Features(np.array([[1.0], [2.0], [4.0], [50.0]])))
    found = fitted.score(Features(np.array([[0.0], [1.0]]))) / fitted.weights + fitted.centres
    assert found[0] == pytest.approx(-3 / np.log(1 / 4 * 2 / 4))
    assert 0 < found[1] < 1  # a copy of a row in the bank


def test_kernel_density_is_of_the_predicted_class_or_of_all_if_that_is_never_predicted():
    train, rows = layered(90), layered(12, 1)
    train.logits = train.logits * torch.tensor([1, 1, 0]) - torch.tensor([0, 0, 99])
    fitted = oodscope.detector("kd-pu", bandwidth=0.7).fit(train)
    bank, answers = train.embedding.numpy(), train.logits.argmax(dim=1).numpy()
    unit = np.mean(np.concatenate([((bank[answers == c] - bank[answers == c].mean(0)) ** 2).sum(1) for c in (0, 1)]))
    expected = []
    for row, logits in zip(rows.embedding.numpy(), rows.logits, strict=True):
        own = bank if logits.argmax() == 2 else bank[answers == int(logits.argmax())]
        density = logsumexp(-((own - row) ** 2).sum(axis=1) / (0.49 * unit)) - np.log(len(own))
        expected.append([-density, float((1 / logits.softmax(dim=0).max() - 1).log())])
    assert (rows.logits.argmax(dim=1) == 2).any()
    torch.testing.assert_close(fitted.score(rows), (torch.tensor(expected) - fitted.centres) @ fitted.weights)


def test_pre_processing_steps_down_each_layers_own_distance():
    model = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    train, holdout, rows = (torch.randn(count, 6).double() for count in (500, 60, 20))
    detector = oodscope.detector("mahalanobis-full", step=0.03, lengths="both")
    guard = oodscope.fit(model, train, holdout, detector, preprocess=lambda x: -2 * x)
    labels, expected = model(-2 * train).argmax(dim=1), []
    unit = nn.functional.normalize
    for layer in (model[:2], lambda x: unit(model[:2](x)), model[:4], lambda x: unit(model[:4](x))):
        start, fitted_on = rows.clone().requires_grad_(), layer(-2 * train).detach()
        (gradient,) = torch.autograd.grad(distances(fitted_on, labels, layer(-2 * start)).sum(), start)
        expected.append(distances(fitted_on, labels, layer(-2 * (rows - 0.03 * gradient.sign()))).detach())
    ensemble = guard.detector.members[0]
    expected = (torch.stack(expected, dim=1) - ensemble.centres) @ ensemble.weights
    np.testing.assert_allclose(guard.check(rows).score, expected, rtol=1e-3, atol=1e-3)


def test_odin_is_tuned_only_where_it_has_outliers_and_an_option_is_open(model, digits):
    data, outliers = (digits["train"], digits["holdout"]), digits["novel"][0][:100]
    assert oodscope.fit(model, *data, "odin").detector.options == {"temperature": None, "step": None}
    guard = oodscope.fit(model, *data, oodscope.detector("odin", temperature=10), outliers=outliers)
    tuning = np.isin(row_hashes(digits["holdout"][0]), guard.used.set_aside)
    assert tuning.sum() == len(guard.calibration.scores) == 150

    def auroc(step):
        fixed = oodscope.fit(model, *data, oodscope.detector("odin", temperature=10, step=step))
        return oodscope.evaluate_scores(fixed.check(data[1][0][tuning]).score, fixed.check(outliers).score).auroc

    assert f"odin (temperature=10, step={guard.detector.step:g})" in str(guard)
    assert auroc(guard.detector.step) >= max(auroc(0), auroc(0.01), auroc(0.2))
    assert len(guard.recalibrate(digits["holdout"]).calibration.scores) == 150


def test_steps_follow_the_range_of_inputs_that_are_normalised_already(model, digits, monkeypatch):
    train, holdout, rows = (digits[name][0] for name in ("train", "holdout", "test"))
    scaled, undo = (4 * train - 2, 4 * holdout - 2), lambda x: (x + 2) / 4
    raw = oodscope.fit(model, train, holdout, "odin").check(rows).score
    found = oodscope.fit(model, *scaled, "odin", preprocess=undo).check(4 * rows - 2).score
    np.testing.assert_allclose(found, raw, rtol=1e-6)
    monkeypatch.setattr(mahalanobis_ensemble, "STEPS", [0.01])
    assert oodscope.fit(model, *scaled, "mahalanobis-full", preprocess=undo).detector.step == 0.04


def test_the_range_is_that_of_all_the_batches(model, digits):
    train = torch.cat([digits["train"][0], 3 * digits["train"][0][:1] - 1])
    view = oodscope.fit(model, train, digits["holdout"][0], "odin", batch_size=100).view()
    assert (view.low, view.high) == (-1, float(train.max()))


def test_a_class_too_small_to_tune_on_and_have_a_threshold_is_named():
    holdout = clusters(400, seed=1)
    holdout = holdout[(holdout.labels != 2) | (torch.arange(400) < 88)]
    with pytest.raises(OodscopeError, match=r"These classes have fewer: 2 \("):
        oodscope.fit(None, clusters(200), holdout, "lid", outliers=clusters(50, novel=True), per_class=True)


def test_the_rate_holds_after_tuning_on_stored_outliers():
    guard = oodscope.fit(None, layered(600), layered(2000, 1), "lid", outliers=layered(3000, 2, shift=4))
    assert 0.03 < (guard.check(layered(4000, 3)).verdict == "novel").mean() < 0.07
    assert guard.detector.k is not None and "1,000 holdout rows, against the outliers given" in str(guard)


def test_an_encoder_is_attacked_through_the_fitted_head(model, digits):
    with torch.inference_mode():
        guard = oodscope.fit(model, digits["train"], digits["holdout"], "mahalanobis-ensemble", new_head=True)
    outcome = oodscope.evaluate_attacks(guard, digits["test"], "bim,epsilon=0.2").attacks
    assert next(iter(outcome.values())).guards["mahalanobis-ensemble"].ranking.auroc > 0.95


def test_a_detector_gets_a_bounded_sample_of_raw_inputs(model, digits):
    class Sampling(ModelDetector, needs=Needs.LOGITS | Needs.GRADIENTS):
        def inputs_wanted(self, example):
            return example.numel()

        def fit_inputs(self, inputs, model):
            self.given = inputs

        def score_inputs(self, inputs, features, model):
            return (features.logits - model.logits(inputs)).abs().sum(dim=1)

    images, labels = (part[digits["train"][1].argsort()] for part in digits["train"])
    guard = oodscope.fit(model, images, digits["holdout"][0], Sampling(), batch_size=16)
    differences, rows = (guard.detector.given[:, None] - images).abs().flatten(2).amax(dim=2).min(dim=1)
    assert len(rows.unique()) == 64 and not differences.any() and len(labels[rows].unique()) == 6
    assert guard.calibration.scores.max() < 1e-3  # each batch came with its own features


@pytest.mark.parametrize(
    ("name", "step"), [("mahalanobis-full", torch.Tensor.detach), ("lid", lambda x: (x * 16).round() / 16)]
)
def test_a_model_without_input_gradients_is_named_and_works_with_outliers(name, step, model, digits):
    data = digits["train"], digits["holdout"]
    with pytest.raises(OodscopeError, match=r"input gradients.*outliers="):
        oodscope.fit(model, *data, name, preprocess=step)
    guard = oodscope.fit(model, *data, "mahalanobis-ensemble", preprocess=step, outliers=digits["novel"][0][:100])
    assert (guard.check(digits["novel"][0][100:]).verdict == "novel").mean() > 0.25


@pytest.mark.parametrize(
    ("name", "holdout", "outliers", "message"),
    [
        ("knn", 200, clusters(50, novel=True), "no use for outliers.*mahalanobis-ensemble"),
        ("lid", 200, None, "Give outliers="),
        ("mahalanobis-full", 200, clusters(50, novel=True), "runs the model again"),
        ("lid", 30, clusters(50, novel=True), "too small.*half"),
        ("lid", 200, clusters(5, novel=True), "5 outliers"),
        ("lid", 200, clusters(200, seed=1), "0 outliers that are not also in the holdout"),
        ("lid", 200, clusters(50, width=8), "another shape"),
    ],
)
def test_bad_tuning_is_refused(name, holdout, outliers, message):
    with pytest.raises(OodscopeError, match=message):
        oodscope.fit(None, clusters(200), clusters(holdout, seed=1), name, outliers=outliers)


@pytest.mark.parametrize("name", ["mahalanobis-full", "lid", "kd-pu"])
def test_an_empty_and_a_one_row_class(name, model, digits):
    images, labels = digits["train"]
    kept = (labels < 4) | (torch.arange(len(labels)) == (labels == 4).nonzero()[0])
    held = digits["holdout"][0][digits["holdout"][1] < 4]
    guard = oodscope.fit(model, (images[kept], labels[kept]), held, name, outliers=digits["novel"][0][:60])
    found, truth = guard.check(digits["test"]), digits["test"][1].numpy()
    assert np.isfinite(found.score).all() and (found.verdict == "novel")[truth < 4].mean() < 0.12


def test_from_the_command_line(digits, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, (images, labels) in digits.items():
        np.savez(f"{name}.npz", images=images[:300], labels=labels[:300])
    torch.save(trained, "weights.pt")
    model = "--model", "oodscope.models.networks:demo_network", "--weights", "weights.pt"
    fit = "fit", "train.npz", "--holdout", "holdout.npz", *model, "--out", "g.safetensors"
    result = run(*fit, "--detector", "mahalanobis-ensemble,layers=block1+block2.1", "--outliers", "novel.npz")
    assert result.status == 0 and "block1, block2.1" in result.out
    assert "their `bim,steps=2` copies" in run(*fit, "--detector", "kd-pu", "--outliers", "bim,steps=2").out
    assert "nor one of fgsm, bim" in run(*fit, "--detector", "lid", "--outliers", "pgd").err
    assert "layers=stages" in run("detectors").out
