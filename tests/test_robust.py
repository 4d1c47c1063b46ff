"""Robust class Gaussians, the noise models, RoG, and the detector that is built on them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.covariance import MinCovDet
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from synthetic import clusters

import oodscope
from oodscope import Features, OodscopeError
from oodscope.label_noise.ensemble import Ensemble
from oodscope.label_noise.planting import flip_noise, open_set_noise, semantic_noise, uniform_noise
from oodscope.stats.robust import discriminant, gaussians_of, own_distances, robust_gaussians


def blobs(classes, each, width, apart=2.0):
    means, labels = apart * torch.randn(classes, width), torch.arange(classes * each) % classes
    return means[labels] + torch.randn(len(labels), width), labels, means


def error(gaussians, means):
    return float((gaussians.means - means).norm(dim=1).mean())


def test_a_hand_worked_case():
    rows = torch.tensor([[1.0], [2], [3], [100], [10], [11], [12], [-50], [7]])
    fit = robust_gaussians(rows, torch.tensor([4, 4, 4, 4, 9, 9, 9, 9, -1]), 0.75)
    assert fit.kept.tolist() == [True, True, True, False, True, True, True, False, True]
    assert fit.gaussians.labels.tolist() == [-1, 4, 9] and fit.gaussians.means[:, 0].tolist() == [7, 2, 11]
    assert float(fit.gaussians.covariance) == pytest.approx(4 / 7)


def test_the_subset_is_a_fixed_point_of_the_stated_size():
    rows, labels, _ = blobs(3, 41, 2)
    gaussians, kept = robust_gaussians(rows, labels, 0.7, readmit=False)
    assert labels[kept].bincount().tolist() == [29] * 3
    offsets = (rows - gaussians.means[labels]).numpy()
    distances = torch.tensor((offsets @ np.linalg.inv(gaussians.covariance.numpy()) * offsets).sum(axis=1))
    torch.testing.assert_close(own_distances(rows, labels, gaussians).double(), distances, rtol=1e-4, atol=1e-4)
    assert all(distances[kept & (labels == c)].max() < distances[~kept & (labels == c)].min() for c in range(3))


def test_agrees_with_scikit_learn():
    rows, _, means = blobs(1, 500, 4)
    rows[:150] += 6
    theirs = MinCovDet(random_state=0).fit(rows.numpy())
    ours, kept = robust_gaussians(rows, torch.zeros(500, dtype=torch.int64))
    assert not kept[:150].any() and (kept.numpy() == theirs.support_).mean() > 0.95
    np.testing.assert_allclose(ours.means[0], theirs.location_, atol=0.06)
    assert error(ours, means) < 0.2


@pytest.mark.parametrize("spoil", [uniform_noise, flip_noise])
@pytest.mark.parametrize(("classes", "each", "width"), [(5, 200, 16), (5, 30, 200), (1000, 30, 16)])
def test_wrong_labels_hardly_move_the_means(spoil, classes, each, width):
    rows, truth, means = blobs(classes, each, width)
    labels = spoil(truth, 0.4)
    gaussians, kept = robust_gaussians(rows, labels)
    assert (labels != truth)[kept].float().mean() < 0.03
    assert error(gaussians, means) < 1.15 * error(gaussians_of(rows, labels, labels == truth), means)


@pytest.mark.parametrize("size", [20, 1e6])
def test_wild_values_in_one_column_of_many(size):
    rows, labels, means = blobs(3, 600, 64)
    rows[:540, 5] += size
    gaussians, kept = robust_gaussians(rows, labels)
    assert not kept[:540].any() and error(gaussians, means) < 0.5


def test_a_unit_that_is_mostly_off_does_not_take_over():
    rows, labels, _ = blobs(2, 400, 4)
    rows = torch.cat([rows, (torch.rand(800, 1) < 0.1).float() + 1e-4 * labels[:, None]], dim=1)
    head = discriminant(robust_gaussians(rows, labels).gaussians)
    rows[:, -1] += 0.01
    assert (head.logits(rows).argmax(dim=1) == labels).float().mean() > 0.95


def test_the_discriminant_is_scikit_learns():
    rows, labels, _ = blobs(3, 100, 5, apart=0.5)
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(rows.double(), labels).predict_proba(rows.double())
    np.testing.assert_allclose(discriminant(gaussians_of(rows, labels)).logits(rows).softmax(1), expected, atol=1e-4)


@given(st.lists(st.integers(1, 40), min_size=2, max_size=5), st.floats(0, 1), st.integers(0, 99))
def test_noise_moves_the_stated_share_of_each_class(sizes, rate, seed):
    own = torch.repeat_interleave(torch.tensor(sizes))
    labels = 10 * own + 3
    uniform, flipped = uniform_noise(labels, rate, seed), flip_noise(labels, rate, seed)
    _, replaced = open_set_noise(torch.zeros(len(own), 1), labels, rate, torch.ones(2, 1), seed)
    for moved in (uniform != labels, flipped != labels, replaced):
        assert abs(moved.sum() - rate * len(own)) <= 0.501
        assert (own.bincount(moved.float()) - rate * torch.tensor(sizes)).abs().max() <= 1.001
    assert torch.isin(uniform, labels).all()
    assert (flipped == 10 * ((own + 1) % len(sizes)) + 3)[flipped != labels].all()


def test_semantic_and_open_set_noise():
    logits = torch.tensor([[3.0, 0, 1], [0, 5, 1], [1, 0.5, 0], [2, 0, 1]])
    assert semantic_noise(torch.tensor([0, 0, 0, 2]), 0.5, logits).tolist() == [0, 1, 0, 0]
    inputs, replaced = open_set_noise(torch.zeros(8, 1), torch.arange(8) % 2, 0.5, torch.arange(1.0, 7)[:, None])
    assert not inputs[~replaced].any() and len(inputs[replaced].unique()) == 4 and inputs[replaced].all()
    with pytest.raises(OodscopeError, match="noise rate"):
        flip_noise(torch.arange(4), 40)


def test_rog_passes_over_a_level_that_memorised():
    rows, truth, _ = blobs(4, 300, 8)
    labels = uniform_noise(truth, 0.4)
    top = 6 * torch.eye(4)[torch.cat([labels[:800], torch.randint(4, (400,))])] + torch.randn(1200, 4)
    features = Features(top, labels=labels, layers={"style": rows[:, :1], "inner": rows})
    rog = Ensemble.rog(features[:800], features[800:1000])
    assert rog.weights[0] > 0.5 and float(rog.weights.sum()) == pytest.approx(1)
    assert (rog.predict(features[1000:]) == truth[1000:]).float().mean() > 0.9
    with pytest.raises(OodscopeError, match="other classes"):
        Ensemble.rog(features[:800], features[800:].with_labels(labels[800:] + 1))


@pytest.mark.parametrize("labelled", [True, False])
def test_the_detector_rejects_what_polluted_its_training_data(labelled):
    def polluted(rows, seed):
        features = clusters(rows, seed=seed)
        features.embedding[: rows // 4, -1] += 12
        return features if labelled else features.with_labels(None)

    test, found = polluted(400, 1), {}
    for name in ("mahalanobis", "robust-mahalanobis"):
        scores = oodscope.detector(name).fit(polluted(1200, 0)).score(test)
        found[name] = oodscope.evaluate_scores(scores[100:], scores[:100]).auroc
    assert found["robust-mahalanobis"] > 0.99 and found["mahalanobis"] < 0.8


def test_a_class_outside_the_detectors_sample_is_still_known():
    train = clusters(800)
    train.labels[0], train.embedding[0] = 4, 50
    fitted = oodscope.detector("robust-mahalanobis", sample_size=100).fit(train)
    assert float(fitted.score(train[:1])) < 1e-3
