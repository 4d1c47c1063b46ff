"""The recipes that need no outliers: `logit-norm`, `randconv`, `pixmix`, `rotation` and `vos`."""

import copy

import numpy as np
import pytest
import torch
from command import run
from PIL import Image, ImageOps
from pytorch_ood import loss as peer
from pytorch_ood.augment.img import pixmix as peer_pixmix
from pytorch_ood.detector import WeightedEBO
from scipy import stats
from synthetic import assert_same_findings
from torch import nn
from torch.nn.functional import cross_entropy

import oodscope
from oodscope import OodscopeError
from oodscope.models.networks import demo_network
from oodscope.perturb import mixing
from oodscope.perturb.fractals import fractals
from oodscope.recipes.randconv import RandConv
from oodscope.recipes.rotation import RotationPrediction
from oodscope.recipes.vos import RecentGaussians, covariance_root, virtual_outliers

IMAGES, LABELS = torch.rand(12, 1, 4, 4, generator=torch.Generator().manual_seed(0)), torch.arange(12) % 3
IMAGES[0, 0, 0, :2] = torch.tensor([0, 1])  # so that they are their own pixels


def small():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 5), nn.Tanh(), nn.Linear(5, 3))


def assert_one_step_descends(recipe, formula):
    model = small()
    start = copy.deepcopy(model).double()
    oodscope.train(model, (IMAGES, LABELS), recipe, 1, optimiser="sgd", rate=0.1, weight_decay=0, batch_size=12)
    formula(start, IMAGES.double()).backward()
    for after, before in zip(model.parameters(), start.parameters(), strict=True):
        expected = before - 0.1 * 1.9 * before.grad  # Nesterov's first step
        torch.testing.assert_close(after.double(), expected, atol=1e-5, rtol=1e-4)


def test_logit_norm_descends_the_peers_loss():
    assert_one_step_descends("logit-norm", lambda model, images: peer.LogitNorm(0.04)(model(images), LABELS))


def test_randconv_descends_the_published_loss(monkeypatch):
    factors = iter([1.5, -1, 3])
    monkeypatch.setattr(RandConv, "_filtered", lambda _, images: next(factors) * images)

    def formula(model, images):
        chances = torch.stack([model(factor * images).softmax(1) for factor in (1.5, -1, 3)])
        divergences = (chances * (chances / chances.mean(0)).log()).sum(2)
        return cross_entropy(model(1.5 * images), LABELS) + 5 * divergences.mean()

    assert_one_step_descends("randconv", formula)


def test_randconv_keeps_the_variance_of_white_noise_and_skips_half():
    recipe, noise = RandConv(), 2 + 3 * torch.randn(1, 3, 40, 40)
    recipe._mean, recipe._deviation = torch.tensor([2, 3])
    filtered = [view for view in (recipe._filtered(noise) for _ in range(400)) if view is not noise]
    assert 170 < len(filtered) < 230
    assert (torch.cat(filtered)[:, :, 3:-3, 3:-3] - 2).square().mean() == pytest.approx(9, rel=0.06)


def test_rotation_descends_the_published_loss(monkeypatch):
    heads, begin = [], RotationPrediction.begin
    monkeypatch.setattr(
        RotationPrediction, "begin", lambda r, run: (begin(r, run), heads.append(copy.deepcopy(r._head)))
    )

    def formula(model, images):
        head = heads[0].double()
        turns = [cross_entropy(head(model[:-1](images.rot90(n, (2, 3)))), torch.full((12,), n)) for n in range(4)]
        return cross_entropy(model(images), LABELS) + sum(turns) / 4

    assert_one_step_descends("rotation", formula)


def test_vos_descends_the_peers_loss_once_it_starts(monkeypatch):
    virtual = torch.randn(3, 5)
    monkeypatch.setattr(RecentGaussians, "outliers", lambda _: virtual)
    regression, weights = nn.Linear(1, 2).double(), nn.Linear(3, 1).double()
    regression.load_state_dict({"weight": torch.tensor([[1.0], [0.0]]), "bias": torch.zeros(2)})
    nn.init.ones_(weights.weight)
    theirs = peer.VOSRegLoss(regression, weights)

    def formula(model, images):
        real, outliers = model(images), model[-1](virtual.double())
        term = theirs._calculate_reg_loss(theirs._energy(real), theirs._energy(outliers))
        return cross_entropy(real, LABELS) + 0.1 * term

    assert_one_step_descends("vos,start=0", formula)
    assert_one_step_descends("vos", lambda model, images: cross_entropy(model(images), LABELS))


def test_a_virtual_outlier_is_as_far_as_the_farthest_of_ten_thousand_draws():
    root = torch.randn(3, 3, dtype=torch.float64)
    covariance, centre = root @ root.T + torch.eye(3), torch.tensor([1.0, -2.0, 3.0])
    drawn = virtual_outliers(centre.double().repeat(2000, 1), covariance_root(covariance)) - centre
    distances = (drawn @ covariance.inverse() * drawn).sum(dim=1)
    farthest = np.random.default_rng(0).chisquare(3, (300, 10_000)).max(axis=1)
    assert stats.ks_2samp(distances, farthest).pvalue > 0.01
    np.testing.assert_allclose(drawn.T.cov() * 3 / farthest.mean(), covariance, atol=0.1 * covariance.max())


def test_the_weights_of_vos_reach_its_score_through_both_files(tmp_path):
    model, (train, holdout, queries) = small(), torch.rand(3, 40, 1, 4, 4)
    oodscope.train(model, (IMAGES, LABELS), "vos,weight=5,start=0", 5, rate=0.1, out=tmp_path / "model.safetensors")
    loaded = oodscope.load_model(tmp_path / "model.safetensors", small())
    oodscope.fit(loaded, train, holdout, "vos").save(tmp_path / "guard")
    weights = torch.tensor(model.oodscope_learned["vos"])
    assert weights.std() > 0.01
    expected = WeightedEBO.score(model(queries).detach(), weights)
    np.testing.assert_allclose(oodscope.load(tmp_path / "guard", loaded).check(queries).score, expected, atol=1e-5)


@pytest.mark.parametrize("recipe", ["randconv", "pixmix"])
def test_bytes_with_the_channels_last_train_too(recipe):
    pixels, seen = (255 * IMAGES.expand(-1, 3, -1, -1).movedim(1, 3)).byte().repeat(1, 2, 2, 1), []
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    oodscope.train(model, (pixels, LABELS), recipe, 2, preprocess=lambda x: seen.append(x) or x / 255)
    assert {(x.dtype, x.shape[1:]) for x in seen} == {(torch.uint8, (8, 8, 3))}
    assert len(torch.cat(seen).unique(dim=0)) > len(pixels)


def test_the_gaussians_of_vos_follow_recent_rows():
    gaussians, labels, mixing = (
        RecentGaussians(3, 2, memory=1000),
        torch.arange(200) % 2,
        torch.tensor([[1, 0.5], [0, 1]]),
    )
    for offset in [5] * 10 + [0] * 100:
        gaussians.update(offset + 3 * labels[:, None] + torch.randn(200, 2) @ mixing, labels)
    np.testing.assert_allclose(gaussians.means[:2], [[0, 0], [3, 3]], atol=0.1)
    np.testing.assert_allclose(gaussians.covariance, mixing.T @ mixing, atol=0.1)
    assert gaussians.outliers().shape == (2, 2)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (mixing.equalise, ImageOps.equalize),
        (mixing.autocontrast, ImageOps.autocontrast),
        (mixing.posterise, lambda image: ImageOps.posterize(image, 3)),
        (mixing.solarise, lambda image: ImageOps.solarize(image, 256 - int(0.3 * 256) - 1)),
    ],
)
def test_the_operations_match_pillows(ours, theirs):
    pixels = (20 + 200 * torch.rand(3, 30, 40) ** 2).byte()
    pixels[2] = 70
    expected = np.asarray(theirs(Image.fromarray(pixels.permute(1, 2, 0).numpy()))).transpose(2, 0, 1)
    np.testing.assert_allclose(255 * ours(pixels[None] / 255, torch.full((1, 1, 1, 1), 0.3))[0], expected, atol=1)


def test_mixing_matches_the_peer(monkeypatch):
    images, others = torch.rand(2, 1, 3, 5, 5).mul(4).floor() / 3
    own, other = (each.flatten() for each in mixing.mixing_weights(torch.zeros(2000, 1, 1, 1), 3))
    np.random.seed(0)
    theirs = np.array([peer_pixmix.get_ab(3) for _ in range(2000)])
    for ours, expected in ((own, theirs[:, 0]), (other, theirs[:, 1]), (own * other, theirs.prod(axis=1))):
        assert stats.ks_2samp(ours, expected).pvalue > 0.01
    for weights in ((0.7, 0.2), (1.3, -0.1)):
        monkeypatch.setattr(peer_pixmix, "get_ab", lambda _, weights=weights: weights)
        for multiply, mix in enumerate((peer_pixmix.add, peer_pixmix.multiply)):
            found = mixing.mixed(images, others, *torch.tensor(weights), bool(multiply))
            torch.testing.assert_close(found, mix(images, others, 3).clamp(0, 1))


def test_pixmix_mixes_each_image_with_its_own_copies_and_picture(monkeypatch):
    # Each channel counts one kind of ingredient, in units of the row's own number.
    numbers = torch.arange(1.0, 4001).view(-1, 1, 1, 1)
    plain, changed, picture = torch.eye(3).view(3, 3, 1, 1)
    monkeypatch.setattr(mixing, "augmented", lambda images, _: images[:, :1] * changed)
    monkeypatch.setattr(mixing, "mixed", lambda images, others, *_: images + others)
    counts = (mixing.pixmix(numbers * plain, numbers * picture) / numbers).flatten(1)
    assert torch.equal(counts, counts.round())
    np.testing.assert_allclose(counts.sum(1).long().bincount() / 4000, [0, *[0.2] * 5], atol=0.03)
    np.testing.assert_allclose(counts.mean(0), [0.5, 1.5, 1], atol=0.05)


def test_fractals_are_varied_pictures():
    pictures = fractals(50, torch.zeros(3, 16, 24))
    assert pictures.shape == (50, 3, 16, 24) and pictures.min() >= 0 and pictures.max() <= 1
    assert pictures.std(dim=(2, 3)).median() > 0.15 and pictures.std(dim=0).min() > 0.15


def test_pixmix_takes_the_users_pictures_in_the_datas_own_range():
    def seen(outliers):
        model, batches = small(), []
        model.register_forward_pre_hook(lambda module, given: batches.append(given[0]) if module.training else None)
        oodscope.train(model.eval(), (10 * IMAGES - 4, LABELS), "pixmix,beta=1", 3, outliers=outliers)
        return torch.cat(batches)

    dark, light = (seen(torch.full_like(IMAGES, shade)) for shade in (-4, 6))
    assert not torch.equal(dark, light) and -4 <= dark.min() < -3 and 5 < light.max() <= 6


@pytest.mark.parametrize(
    ("recipe", "detector"),
    [("logit-norm", "msp"), ("randconv", "msp"), ("pixmix", "msp"), ("rotation", "rotation"), ("vos", "vos")],
)
def test_a_saved_model_of_ones_own_scores_as_it_did(recipe, detector, digits, tmp_path):
    model, path = demo_network(), tmp_path / "model.safetensors"
    oodscope.train(model, digits["train"], recipe, 8, out=path, batch_size=32)
    assert model.state_dict().keys() == demo_network().state_dict().keys()
    models = (model, oodscope.load_model(path, demo_network()))
    guards = [oodscope.fit(each, digits["train"], digits["holdout"], detector) for each in models]
    known = guards[0].check(digits["test"])
    assert_same_findings(guards[1].check(digits["test"]), known)
    assert np.mean(known.prediction == digits["test"][1].numpy()) > 0.9
    assert oodscope.evaluate_scores(known.score, guards[1].check(digits["novel"]).score).auroc > 0.8


@pytest.mark.parametrize(
    ("recipe", "inputs", "message"),
    [
        ("randconv", IMAGES.flatten(1), "needs images"),
        ("pixmix", IMAGES.flatten(1), "needs images"),
        ("rotation", IMAGES.view(12, 1, 2, 8), "square"),
        ("logit-norm,temperature=0", IMAGES, "temperature"),
        ("vos,start=40", IMAGES, "from 0 to 1"),
    ],
)
def test_what_cannot_work_is_refused(recipe, inputs, message):
    with pytest.raises(OodscopeError, match=message):
        oodscope.train(small(), (inputs, LABELS), recipe, 1)


def test_options_are_listed_as_the_command_line_reads_them():
    listed = run("recipes").out
    assert "blend=false weight=auto" in listed and "rounds=4 beta=3 " in listed and "outliers (optional)" in listed
