"""SEM, its mixtures and its fine-tuning, against scikit-learn and plain formulas."""

import copy

import numpy as np
import pytest
import torch
from scipy.special import logsumexp
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture
from torch import nn

import oodscope
from oodscope import Features, OodscopeError
from oodscope.recipes.source_awareness import SourceAwareness
from oodscope.stats.density import principal_axes
from oodscope.stats.mixture import fit_mixture


def features(rows, seed):
    """Four classes in a wide embedding, and three sources in the style statistics."""
    random = np.random.default_rng(seed)
    labels, sources = np.arange(rows) % 4, np.arange(rows) % 3
    embedding = random.normal(size=(rows, 12)) * np.linspace(1.5, 0.2, 12) + 14 * np.eye(4, 12)[labels]
    style = 2 + random.normal(size=(rows, 4)) * (1 + sources[:, None]) / 20 + 2 * np.eye(3, 4)[sources]
    return Features(embedding, labels=labels, layers=[style])


TRAIN, TEST = features(3000, 0), features(60, 1)
TEST.embedding[:10] *= 3
TEST.style[5:20] += 3


def log_density(train, test, components, covariance, dimensions=None, kernel=False):
    train, test = np.asarray(train), np.asarray(test)
    if dimensions:
        reduce = PCA(dimensions).fit(train).transform
        train, test = reduce(train), reduce(test)
    mixture = GaussianMixture(components, covariance_type=covariance, random_state=0, reg_covar=1e-9).fit(train)
    if not kernel:
        return mixture.score_samples(test)
    offsets = test[:, None] - mixture.means_
    return logsumexp(
        -np.einsum("nki,ij,nkj->nk", offsets, mixture.precisions_, offsets) / 2, axis=1, b=mixture.weights_
    )


def score(**options):
    return oodscope.detector("sem", dimensions=6, **options).fit(TRAIN).score(TEST).numpy()


def test_the_papers_formula_is_a_ratio_of_two_densities():
    top = log_density(TRAIN.embedding, TEST.embedding, 4, "full", 6)
    style = log_density(TRAIN.style, TEST.style, 3, "full")
    np.testing.assert_allclose(score(formula="paper"), style - top, rtol=1e-3, atol=1e-2)


def test_the_released_formula_floors_both_kernels_and_takes_variances():
    train, test = (np.concatenate([each.style[:, :2], each.style[:, 2:] ** 2], axis=1) for each in (TRAIN, TEST))
    kernels = (
        log_density(TRAIN.embedding, TEST.embedding, 4, "tied", 6, True),
        log_density(train, test, 3, "tied", None, True),
    )
    top, style = (np.log(np.exp(each) + np.float32(1e-45)) for each in kernels)
    np.testing.assert_allclose(score(formula="released"), 0.01 * style - top, rtol=1e-3, atol=1e-2)


def test_the_default_caps_only_the_style_term():
    top = log_density(TRAIN.embedding, TEST.embedding, 4, "tied", 6)
    style, kernel = (log_density(TRAIN.style, TEST.style, 3, "tied", kernel=each) for each in (False, True))
    assert kernel.min() < -200 and top.min() < -200
    np.testing.assert_allclose(
        score(normalise=False), 0.01 * (style - kernel + kernel.clip(-103.28)) - top, rtol=1e-3, atol=1e-2
    )
    np.testing.assert_allclose(
        score(normalise=False, weight=0.5, cap=7), 0.5 * (style - kernel + kernel.clip(-7)) - top, 1e-3, 1e-2
    )


def test_the_default_takes_top_features_at_unit_length_unless_they_are_too_long():
    longest = TRAIN.embedding.norm(dim=1).max()
    train, test = (
        Features(each.embedding / each.embedding.norm(dim=1, keepdim=True).clamp_max(longest), layers=each.layers)
        for each in (TRAIN, TEST)
    )
    expected = oodscope.detector("sem", dimensions=6, components=4, normalise=False).fit(train).score(test)
    assert test.embedding.norm(dim=1).max() > 2
    np.testing.assert_allclose(score(), expected, rtol=1e-6)


def test_wild_inputs_are_not_ranked_as_ordinary(model, digits):
    known = digits["test"][0]
    wild = torch.cat([torch.rand(50, 1, 8, 8), 100 * torch.randn(50, 1, 8, 8), 30 * known[:50], torch.ones(5, 1, 8, 8)])
    auroc = {}
    for formula in ("capped", "paper"):
        guard = oodscope.fit(model, digits["train"], digits["holdout"], oodscope.detector("sem", formula=formula))
        auroc[formula] = oodscope.evaluate_scores(guard.check(known).score, guard.check(wild).score).auroc
    assert auroc["capped"] > 0.97 and auroc["paper"] < auroc["capped"]


def test_a_named_layer_takes_the_embeddings_place(model, digits):
    guard = oodscope.fit(model, digits["train"], digits["holdout"], oodscope.detector("sem", layer="block2"))
    other = oodscope.fit(model, digits["train"], digits["holdout"], "sem", embedding_layer="block2")
    np.testing.assert_allclose(guard.check(digits["test"]).score, other.check(digits["test"]).score, rtol=1e-4)


def test_class_variance_pca_ignores_what_separates_the_classes():
    labels = torch.arange(3000) % 2
    rows = (
        torch.randn(3000, 3, dtype=torch.float64) * torch.tensor([1, 3, 0.1]) + 20 * labels[:, None] * torch.eye(3)[0]
    )
    assert [int(principal_axes(rows, 1, given).abs().argmax()) for given in (None, labels)] == [0, 1]


@pytest.mark.parametrize("covariance", ["tied", "full"])
@pytest.mark.parametrize("seed", range(3))
def test_mixtures_are_as_likely_as_scikit_learns(covariance, seed):
    random = np.random.default_rng(seed)
    rows = (
        random.normal(size=(3000, 8)) @ random.normal(size=(8, 8)) + 4 * random.normal(size=(6, 8))[np.arange(3000) % 6]
    )
    centred = torch.tensor(rows - rows.mean(axis=0))
    ours = fit_mixture(centred, 6, centred.square().mean(dim=0), covariance == "tied").log_density(centred).mean()
    assert ours > GaussianMixture(6, covariance_type=covariance, random_state=0).fit(rows).score(rows) - 0.02


class Watched(SourceAwareness):
    """Works each step's loss out again, from the inputs and a copy of the model."""

    def begin(self, training):
        super().begin(training)
        self.model = copy.deepcopy(training.extractor.model)

    def extra_inputs(self, step):
        self.blend = super().extra_inputs(step)
        return self.blend

    def loss(self, step, outputs, extra):
        share, partners = self._share, self._partners
        torch.testing.assert_close(self.blend, share * step.inputs + (1 - share) * step.inputs[partners])
        centre, whitening, means, log_weights = self._frozen.buffers()

        def kernel(inputs):
            maps = self.model.block1(inputs)
            style = torch.cat([maps.mean(dim=(2, 3)), (maps.var(dim=(2, 3), correction=0) + 1e-6).sqrt()], dim=1)
            return (
                (-torch.cdist((style - centre) @ whitening, means).square() / 64).exp() @ log_weights.softmax(0)
            ).mean()

        targets = nn.functional.one_hot(step.labels, 6).float()
        mixed = nn.functional.cross_entropy(self.model(self.blend), share * targets + (1 - share) * targets[partners])
        found = super().loss(step, outputs, extra)
        Watched.losses = found, 0.3 * mixed + 2 * (1 - kernel(step.inputs)) + 5 * kernel(self.blend)
        return found


def test_the_source_awareness_loss(model, digits):
    recipe = Watched(mixed=0.3, tighten=2, repel=5, kernel="wide")
    oodscope.train(model, digits["train"], recipe, 1, batch_size=500)
    torch.testing.assert_close(*Watched.losses, rtol=1e-3, atol=0)


def test_its_terms_switch_off(model, digits):
    off = oodscope.recipe("source-awareness", clean=1, mixed=0, tighten=0, repel=0)
    one, other = (
        oodscope.train(copy.deepcopy(model), digits["train"], each, 1, optimiser="sgd") for each in (off, "plain")
    )
    torch.testing.assert_close(one.state_dict(), other.state_dict())
    with pytest.raises(OodscopeError, match="Every term"):
        oodscope.recipe("source-awareness", clean=0, mixed=0, tighten=0, repel=0)


def test_the_source_terms_part_mixtures_from_ordinary_inputs(model, digits):
    inputs = digits["test"][0]

    def separation(network):
        style = oodscope.detector("style").fit(oodscope.extract(network, digits["train"]))
        blends = (inputs + inputs.flip(0)) / 2
        return oodscope.evaluate_scores(*(style.score(oodscope.extract(network, x)) for x in (inputs, blends))).auroc

    before = separation(model)
    recipe = oodscope.recipe("source-awareness", clean=0, mixed=0, tighten=1, repel=1, kernel="wide", alpha=4)
    assert separation(oodscope.train(model, digits["train"], recipe, 6)) > before + 0.02
