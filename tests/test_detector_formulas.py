"""Scores against plain float64 formulas, scikit-learn and pytorch-ood."""

import numpy as np
import pytest
import torch
from pytorch_ood import detector as peer
from scipy.special import logsumexp, softmax
from scipy.stats import entropy, spearmanr
from sklearn.mixture import GaussianMixture
from synthetic import clusters

import oodscope
from oodscope import Features

TRAIN = clusters(2000)
TEST = Features.concatenate([clusters(100, seed=1), clusters(100, seed=2, novel=True)])


def score(name, train=TRAIN, test=TEST, **options):
    return oodscope.detector(name, **options).fit(train).score(test).numpy()


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def squared_distances(rows, mean, covariance):
    return np.einsum("ij,jk,ik->i", rows - mean, np.linalg.inv(covariance), rows - mean)


def test_logit_scores():
    z = TEST.logits.double().numpy()
    top = softmax(z, axis=1).max(axis=1)
    np.testing.assert_allclose(score("msp"), np.log((1 - top) / top), atol=1e-5)
    np.testing.assert_allclose(score("entropy"), entropy(softmax(z, axis=1), axis=1), rtol=1e-5)
    np.testing.assert_allclose(score("max-logit"), -z.max(axis=1))
    np.testing.assert_allclose(score("energy", temperature=2.5), -2.5 * logsumexp(z / 2.5, axis=1), rtol=1e-5)


@pytest.mark.parametrize("name", ["msp", "entropy"])
def test_saturated_probabilities_do_not_tie(name):
    margins = np.array([1, 20, 40, 110, 680, 700, 800, 1e4, 1e6], dtype=np.float32)
    scores = oodscope.detector(name).score(Features(logits=np.stack([margins, 0 * margins, -margins], axis=1)))
    assert (scores.diff() < 0).all()


@pytest.mark.parametrize("suffix", ["", "++"])
def test_mahalanobis_scores(suffix):
    train, test = ((unit if suffix else np.asarray)(f.embedding.double().numpy()) for f in (TRAIN, TEST))
    labels = TRAIN.labels.numpy()
    means = np.stack([train[labels == c].mean(axis=0) for c in range(4)])
    within = np.cov((train - means[labels]).T, bias=True)
    nearest = np.min([squared_distances(test, mean, within) for mean in means], axis=0)
    background = squared_distances(test, train.mean(axis=0), np.cov(train.T, bias=True))
    np.testing.assert_allclose(score(f"mahalanobis{suffix}"), nearest, rtol=1e-4)
    np.testing.assert_allclose(score(f"relative-mahalanobis{suffix}"), nearest - background, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("name", ["mahalanobis", "relative-mahalanobis"])
@pytest.mark.parametrize("rows", [40, 2000])
def test_mahalanobis_ignores_each_columns_unit(name, rows):
    scales = torch.logspace(-4, 4, 16)
    scaled = score(
        name, Features(TRAIN.embedding * scales, labels=TRAIN.labels)[:rows], Features(TEST.embedding * scales)
    )
    np.testing.assert_allclose(scaled, score(name, TRAIN[:rows]), rtol=1e-3, atol=1e-3)


def test_a_dead_unit_that_fires_is_far():
    train = Features(torch.nn.functional.pad(TRAIN.embedding, (0, 1)), labels=TRAIN.labels)
    quiet, firing = (Features(torch.nn.functional.pad(TEST.embedding[:100], (0, 1), value=v)) for v in (0, 0.1))
    assert score("mahalanobis", train, firing).min() > score("mahalanobis", train, quiet).max()


@pytest.mark.parametrize("k", [1, 7, 50])
def test_knn(k):
    train, test = (unit(f.embedding.double().numpy()) for f in (TRAIN, TEST))
    distances = np.sort(np.linalg.norm(test[:, None] - train, axis=2), axis=1)
    np.testing.assert_allclose(score("knn", k=k), distances[:, k - 1], atol=1e-5)


def test_knn_says_when_it_samples(monkeypatch):
    monkeypatch.setattr("oodscope.detectors.knn.USUAL_BANK", 500)
    with pytest.warns(UserWarning, match="500 of 2,000"):
        score("knn")


def test_vim():
    weight, bias = (part.double().numpy() for part in TRAIN.head)
    origin = -np.linalg.pinv(weight) @ bias
    train, test = (f.embedding.double().numpy() - origin for f in (TRAIN, TEST))
    axes = np.linalg.svd(train, full_matrices=False)[2][8:].T
    alpha = TRAIN.logits.amax(dim=1).double().mean().item() / np.linalg.norm(train @ axes, axis=1).mean()
    expected = alpha * np.linalg.norm(test @ axes, axis=1) - logsumexp(TEST.logits.numpy(), axis=1)
    np.testing.assert_allclose(score("vim"), expected, rtol=1e-4, atol=1e-4)


def test_style_density_is_scikit_learns_tied_mixture():
    random = np.random.default_rng(0)
    rows = random.normal(size=(1500, 5)) * [1, 2, 0.5, 1, 1] + 9 * np.eye(3, 5)[random.integers(3, size=1500)]
    expected = -GaussianMixture(3, covariance_type="tied", random_state=0).fit(rows).score_samples(rows[:99] + 1)
    found = score("style", Features(layers=[rows]), Features(layers=[rows[:99] + 1]))
    np.testing.assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("mahalanobis", lambda: peer.Mahalanobis(None)),
        ("relative-mahalanobis", lambda: peer.RMD(None)),
        ("knn", lambda: peer.KNN(None)),
        ("vim", lambda: peer.ViM(None, 8, *TRAIN.head)),
    ],
)
def test_feature_scores_rank_as_pytorch_oods(name, theirs):
    expected = theirs().fit_features(TRAIN.embedding, TRAIN.labels).predict_features(TEST.embedding)
    assert spearmanr(score(name), expected).statistic > 0.9999


@pytest.mark.parametrize(
    ("name", "theirs"),
    [("msp", peer.MaxSoftmax), ("max-logit", peer.MaxLogit), ("entropy", peer.Entropy), ("energy", peer.EnergyBased)],
)
def test_logit_scores_rank_as_pytorch_oods(name, theirs):
    logits = 3 * torch.randn(300, 4)
    assert spearmanr(score(name, test=Features(logits=logits)), theirs(None).predict_logits(logits)).statistic > 0.9999


@pytest.mark.parametrize("temperature", [10, 1000])
def test_odin(model, digits, temperature):
    odin, inputs = oodscope.detector("odin", temperature=temperature, step=0.01), digits["novel"][0][:200]
    guard = oodscope.fit(model, digits["train"], digits["holdout"], odin, preprocess=oodscope.Normalize(0, 0.5))
    with torch.inference_mode():
        found = guard.check(inputs.clone()).score
    start = inputs.double().requires_grad_()
    (model.double()(2 * start) / temperature).log_softmax(dim=1).amax(dim=1).sum().backward()
    top = (model(2 * (start + 0.01 * start.grad.sign())) / temperature).softmax(dim=1).amax(dim=1).detach().numpy()
    np.testing.assert_allclose(found, np.log((1 - top) / top), rtol=1e-4, atol=1e-4)
    theirs = peer.ODIN(model, eps=0.01, temperature=temperature, norm_std=[0.5]).predict(2 * inputs.double())
    assert spearmanr(found, theirs).statistic > 0.9999


@pytest.mark.parametrize("rank", [8, 200])
def test_style_sees_a_change_outside_its_principal_components(rank):
    mixing = torch.linalg.qr(torch.randn(200, 200)).Q * torch.logspace(0, -1, 200)
    train, known = (torch.randn(rows, rank) @ mixing.T[:rank] + 3 for rows in (2000, 100))
    fitted = oodscope.detector("style").fit(Features(layers=[train]))
    plain, moved = (fitted.score(Features(layers=[rows])) for rows in (known, known + 50 * mixing[:, -1]))
    assert oodscope.evaluate_scores(plain, moved).auroc > 0.95
    torch.testing.assert_close(fitted.score(Features(layers=[known[:1]])), plain[:1], rtol=1e-3, atol=1e-2)
