"""The detectors that read feature maps, run the model again, or need several predictions."""

import copy
import math

import numpy as np
import pytest
import torch
from command import run
from pytorch_ood import detector as peer
from scipy import special, stats
from synthetic import assert_same_findings
from torch import nn
from torch.nn import functional

import oodscope
from oodscope import Features, OodscopeError
from oodscope.models.reductions import gram_sums, mean_without_rank_one, without_rank_one

IMAGES = torch.rand(260, 2, 6, 6, generator=torch.Generator().manual_seed(0))
TRAIN, HOLDOUT, QUERIES = IMAGES[:200], IMAGES[200:240], IMAGES[240:] * torch.linspace(0.5, 2, 20).view(-1, 1, 1, 1)


def cnn(pooled=True, width=24):
    def block(inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3), nn.ReLU())

    head = [nn.AdaptiveAvgPool2d(1)] * pooled + [nn.Flatten(), nn.Linear(width if pooled else 4 * width, 3)]
    model = nn.Sequential(block(2, 5), block(5, width), nn.Sequential(*head)).eval().requires_grad_(False)
    head[-1].weight *= 30
    head[-1].bias -= model(TRAIN).mean(dim=0)  # so that every class is predicted
    return model


def guard_of(model, name, **options):
    return oodscope.fit(model, TRAIN, HOLDOUT, oodscope.detector(name, **options))


def passes_through(module, work):
    rows = []
    with module.register_forward_hook(lambda _, given, output: rows.append(len(output))):
        work()
    return sum(rows) / len(QUERIES)


def plain_gram_sums(maps):
    maps = maps.double().reshape(*maps.shape[:2], -1).numpy()
    sums = [(maps**j @ (maps**j).swapaxes(1, 2)).sum(axis=2) for j in range(1, 6)]
    return np.hstack([np.sign(each) * abs(each) ** (1 / j) for j, each in enumerate(sums, 1)])


@pytest.mark.parametrize("scale", [1e-6, 1, 1e8])
def test_gram_sums_match_the_whole_matrix_at_any_scale(scale):
    maps = (torch.randn(4, 5, 7) + 0.5) * scale
    np.testing.assert_allclose(gram_sums(maps), plain_gram_sums(maps), rtol=1e-4)
    assert not gram_sums(torch.zeros(1, 2, 3)).any()


def test_gram_follows_the_formula_and_the_peer_in_one_pass():
    model = cnn()
    guard = guard_of(model, "gram", layers=["0", "1"])
    fitted, classes = guard.scorer.detector, model(QUERIES).argmax(dim=1)

    def maps(images):
        return [model[0](images), model[:2](images), model[:2](images).mean(dim=(2, 3), keepdim=True)]

    low, high = fitted.lowest[classes].double().numpy(), fitted.highest[classes].double().numpy()
    sums = np.hstack([plain_gram_sums(each) for each in maps(QUERIES)])
    shares = (low - sums).clip(0) / abs(low).clip(1e-6) + (sums - high).clip(0) / abs(high).clip(1e-6)
    expected = sum(part.sum(1) / float(n) for part, n in zip(np.split(shares, [25, 145], 1), fitted.usual, strict=True))
    np.testing.assert_allclose(guard.check(QUERIES).score, expected, rtol=1e-3, atol=1e-3)
    assert passes_through(model[0], lambda: guard.check(QUERIES)) == 1
    theirs = torch.cat([peer.Gram._gram_vector(maps(QUERIES)[0], j) for j in range(1, 6)], dim=1)
    np.testing.assert_allclose(gram_sums(maps(QUERIES)[0].flatten(2)), theirs, rtol=1e-4, atol=1e-6)
    deviation = peer.Gram._deviation(theirs, fitted.lowest[classes, :25], fitted.highest[classes, :25])
    live = (low[:, :25] > 1e-3).all(axis=1)  # it adds 1e-6 to a divisor, where we floor it
    np.testing.assert_allclose(deviation[live], shares[live, :25].sum(1), rtol=2e-3, atol=1e-4)


def test_gram_by_hand():
    # One entry f gives f² at every order. Class 0 ranges from 1 to 4, class 1 is 9, and class 2 is never predicted.
    def rows(values, classes):
        return Features(torch.tensor(values)[:, None], torch.eye(3)[classes])

    fitted = oodscope.detector("gram").fit(rows([1.0, 2.0, 3.0] * 20, [0, 0, 1] * 20))
    scores = fitted.score(rows([1.5, 3.0, 0.5, 3.0, 2.0, 6.0], [0, 0, 0, 1, 2, 2]))
    np.testing.assert_allclose(scores, [0, 5 * 5 / 4, 5 * 0.75, 0, 0, 5 * 3], atol=1e-4)


def test_gram_refuses_the_means_of_layers():
    model = cnn()
    with pytest.raises(OodscopeError, match="stages:gram"):
        oodscope.detector("gram").fit(oodscope.extract(model, TRAIN, layers="stages"))
    train, queries = (oodscope.extract(model, images, layers="stages:gram") for images in (TRAIN, QUERIES))
    scores = oodscope.detector("gram").fit(train).score(queries)
    assert scores[-5:].min() > scores[6:8].max()  # the brightest against the unchanged


@pytest.mark.parametrize("shape", [(9, 4), (4, 9)])
def test_rank_one_removal_matches_the_svd(shape):
    maps = torch.randn(6, *shape).relu()
    left, values, right = np.linalg.svd(maps.double().numpy(), full_matrices=False)
    expected = (left[:, :, 1:] * values[:, None, 1:]) @ right[:, 1:]
    maps[0], expected[0] = 0, 0
    for scale in (1e-14, 1, 1e14):
        np.testing.assert_allclose(without_rank_one(maps * scale) / scale, expected, atol=1e-4)
    np.testing.assert_allclose(mean_without_rank_one(maps), expected.mean(axis=2), atol=1e-4)


@pytest.mark.parametrize(("pooled", "layer", "passes"), [(True, None, 1), (False, None, 2), (True, "0", 2)])
def test_rankfeat_matches_the_peer(pooled, layer, passes):
    model, split = cnn(pooled), 1 if layer else 2
    guard = guard_of(model, "rankfeat", layer=layer)
    expected = peer.RankFeat(model[:split], model[split:])(QUERIES)
    np.testing.assert_allclose(guard.check(QUERIES).score, expected, rtol=1e-3, atol=1e-3)
    assert passes_through(model[0], lambda: guard.check(QUERIES)) == passes


class Tokens(nn.Module):
    """Reads an image as 12 tokens, with the batch on the second axis of its transformer."""

    def __init__(self):
        super().__init__()
        self.block, self.last, self.head = nn.TransformerEncoderLayer(6, 2, 8, 0.3), nn.Linear(6, 8), nn.Linear(8, 3)

    def forward(self, images):
        return self.head(self.last(self.block(images.flatten(1, 2).transpose(0, 1)).transpose(0, 1))[:, 0])


def test_rankfeat_edits_tokens():
    model = Tokens().eval()
    with torch.no_grad():
        tokens = model.last(model.block(QUERIES.flatten(1, 2).transpose(0, 1)).transpose(0, 1)).double()
        left, values, right = torch.linalg.svd(tokens, full_matrices=False)
        expected = -model.head(((left[:, :, 1:] * values[:, None, 1:]) @ right[:, 1:])[:, 0].float()).logsumexp(1)
    np.testing.assert_allclose(guard_of(model, "rankfeat").check(QUERIES).score, expected, atol=1e-3)


@pytest.mark.parametrize("variant", ["a", "l"])
def test_adascale_follows_the_formula(variant):
    model = cnn(pooled=False, width=50).double()
    guard, head = guard_of(model, "adascale", variant=variant, low=0.6), model[2][-1]
    deviation = TRAIN.double().std(dim=(0, 2, 3), correction=0)[:, None, None]

    def embed(image):
        return model[:2](image[None]).flatten()

    def instability(image):
        unit = (image.double() / deviation).requires_grad_()
        (gradient,) = torch.autograd.grad(head(embed(unit * deviation)).max(), unit)
        idle = gradient.abs() <= gradient.abs().flatten().sort().values[2]  # 5% of 72 entries
        before, after = embed(image.double()), embed((unit.detach() + 0.5 * gradient.sign() * idle) * deviation)
        order = before.argsort(descending=True)
        return float(10 * (after - before)[order[:2]].abs().sum() + after[order[:10]].relu().sum())

    usual, expected = np.array([instability(image) for image in TRAIN]), []
    for image in QUERIES:
        share = 0.6 + (1 - np.mean(usual <= instability(image))) * 0.25
        embedding = embed(image.double())
        ratio = embedding.sum() / embedding.topk(200 - round(share * 200)).values.sum()
        expected.append(-(head(embedding * ratio.exp()) if variant == "a" else head(embedding) * ratio**2).logsumexp(0))
    np.testing.assert_allclose(guard.check(QUERIES).score, expected, rtol=1e-4)


def test_adascale_with_a_fixed_share_is_the_peers_lts():
    model = cnn(pooled=False)
    guard = guard_of(model, "adascale", variant="l", low=0.95, high=0.95)
    expected = peer.LTS(None, model[2][-1]).predict_features(model[:2](QUERIES).flatten(1))
    np.testing.assert_allclose(guard.check(QUERIES).score, expected, rtol=1e-4)


def plain_doubt(logits, measure):
    chances = special.softmax(np.asarray(logits, dtype=np.float64), axis=2)
    mean = chances.mean(axis=0)
    return {
        "max-probability": -special.logit(mean.max(axis=1)),
        "entropy": stats.entropy(mean, axis=1),
        "mutual-information": stats.entropy(mean, axis=1) - stats.entropy(chances, axis=2).mean(axis=0),
    }[measure]


class Dropping(nn.Module):
    def __init__(self, skips=False):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4))
        self.channels, self.head, self.skips = nn.Dropout2d(0.25, inplace=True), nn.Linear(64, 3), skips

    def forward(self, images):
        maps = self.stem(images)
        maps = maps + self.channels(maps.relu()) if self.skips else self.channels(maps)
        return 4 * self.head(functional.dropout(maps.flatten(1), 0.5, self.training))


@pytest.mark.parametrize("measure", ["max-probability", "entropy", "mutual-information"])
@pytest.mark.parametrize("skips", [False, True])
def test_mc_dropout_follows_the_formula(measure, skips):
    model, logits = Dropping(skips).eval().requires_grad_(False), []
    for seed in range(8):
        random, maps = torch.Generator().manual_seed(seed), model.stem(QUERIES)
        channels, entries = torch.rand(4, 1, 1, generator=random) >= 0.25, torch.rand(64, generator=random) >= 0.5
        maps = maps + maps.relu() * channels / 0.75 if skips else maps * channels / 0.75
        logits.append(4 * model.head(maps.flatten(1) * entries * 2))
    guard = guard_of(model, "mc-dropout", measure=measure, passes=8)
    np.testing.assert_allclose(guard.check(QUERIES).score, plain_doubt(logits, measure), rtol=1e-4, atol=1e-5)
    assert passes_through(model.stem, lambda: guard.check(QUERIES)) == 1 + (8 if skips else 1)


def test_mc_dropout_converges_to_the_peer():
    model = Dropping().eval()
    ours = special.expit(-guard_of(model, "mc-dropout", measure="max-probability", passes=1500).check(QUERIES).score)
    theirs = -peer.MCD(model, 100, "mean")(QUERIES.repeat(15, 1, 1, 1)).view(15, -1).mean(dim=0)
    np.testing.assert_allclose(ours, theirs, atol=0.04)


@pytest.mark.parametrize("measure", ["max-probability", "entropy", "mutual-information"])
def test_an_ensemble_follows_the_formula_in_one_pass(measure):
    members = [cnn(), cnn(pooled=False), cnn()]
    guard, logits = guard_of(oodscope.Ensemble(members), "ensemble", measure=measure), [m(QUERIES) for m in members]
    found = guard.check(QUERIES)
    np.testing.assert_allclose(found.score, plain_doubt(logits, measure), rtol=1e-4, atol=1e-6)
    np.testing.assert_array_equal(found.prediction, torch.stack(logits).softmax(2).mean(0).argmax(1))
    assert passes_through(members[0], lambda: guard.check(QUERIES)) == 1


def test_rotation_follows_the_formula(model, digits):
    guard, images = oodscope.fit(model, digits["train"], digits["holdout"], "rotation"), digits["test"][0]
    fitted = guard.scorer.detector
    with torch.no_grad():
        turns = [functional.linear(model[:-1](images.rot90(n, (2, 3))), fitted.weight, fitted.bias) for n in range(4)]
        sureness = stats.entropy(np.full((len(images), 6), 1 / 6), model(images).double().softmax(1), axis=1)
    losses = np.mean([-each.double().log_softmax(1)[:, n] for n, each in enumerate(turns)], axis=0)
    np.testing.assert_allclose(guard.check(images).score, losses - sureness, atol=1e-3)
    assert np.mean([each.argmax(1) == n for n, each in enumerate(turns)]) > 0.6  # chance is 0.25


def encoder():
    return nn.Sequential(*cnn()[:2], nn.Dropout(0.2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 5))


@pytest.mark.parametrize(
    ("name", "build"),
    [
        *((name, Dropping) for name in ("gram", "rankfeat", "adascale", "rotation", "mc-dropout")),
        *((name, encoder) for name in ("gram", "rankfeat", "adascale", "rotation", "mc-dropout")),
        ("mc-dropout", Tokens),
        ("ensemble", lambda: oodscope.Ensemble([Dropping(), Tokens()])),
    ],
)
def test_scores_are_repeatable_and_the_model_is_left_as_found(name, build, tmp_path):
    model = build().train()
    before, state, labels = copy.deepcopy(model), torch.get_rng_state(), (IMAGES[:, 0].mean((1, 2)) > 0.5).long()
    if build is encoder:
        guard = oodscope.fit(model, (TRAIN, labels[:200]), HOLDOUT, name, new_head=True)
    else:
        guard = guard_of(model, name)
    found = guard.check(QUERIES)
    assert len(set(found.score)) > 10
    with torch.inference_mode():
        assert_same_findings(guard.check(QUERIES.flip(0), batch_size=3), found[::-1])
    guard.save(tmp_path / "guard")
    assert_same_findings(oodscope.load(tmp_path / "guard", model).check(QUERIES), found)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(each.training and not each._forward_hooks for each in model.modules())
    assert all(each.grad is None for each in model.parameters()) and torch.equal(torch.get_rng_state(), state)


def flat(*tail):
    return nn.Sequential(nn.Flatten(), nn.Linear(72, 8), nn.Linear(8, 3), *tail)


@pytest.mark.parametrize(
    ("build", "name", "options", "message"),
    [
        (cnn, "mc-dropout", {}, "no dropout"),
        (cnn, "mc-dropout", {"measure": "variance"}, "one of max-probability"),
        (cnn, "vos", {}, "`vos` recipe"),
        (cnn, "ensemble", {}, "not an ensemble"),
        (flat, "rankfeat", {}, "no layer of channels"),
        (flat, "rankfeat", {"layer": "1"}, "is a vector"),
        (cnn, "adascale", {"low": 0.9}, "`high` .* from 0.9"),
        (lambda: oodscope.Ensemble([cnn()]), "ensemble", {}, "at least two"),
        (lambda: oodscope.Ensemble([cnn(), flat(nn.Linear(3, 4))]), "ensemble", {}, r"\[3, 4\] outputs"),
        (lambda: oodscope.Ensemble([cnn(), flat(nn.Softmax(1))]), "ensemble", {}, "Member 2 .* probabilities"),
    ],
)
def test_what_cannot_work_is_refused(build, name, options, message):
    with pytest.raises(OodscopeError, match=message):
        guard_of(build(), name, **options)


def test_an_ensemble_of_files_on_the_command_line(digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, (images, labels) in digits.items():
        np.savez(f"{name}.npz", images=images, labels=np.array(list("uvwxyzabcd"))[labels])
    for seed, name in enumerate("abc"):
        oodscope.train(oodscope.network("mlp", width=32), "train.npz", out=f"{name}.safetensors", seed=seed)
    both = ("--model", "a.safetensors+b.safetensors")
    assert not run("fit", "train.npz", *both, "--holdout", "holdout.npz", "--detector", "ensemble", "--out", "g").status
    assert ",known," in run("check", "g", "test.npz", *both).out
    assert "another model" in run("check", "g", "test.npz", "--model", "a.safetensors+c.safetensors").err
    guard = oodscope.load("g", oodscope.Ensemble(["a.safetensors", "b.safetensors"]))
    known, novel = guard.check("test.npz"), guard.check("novel.npz")
    assert np.mean(known.label == np.load("test.npz")["labels"]) > 0.9
    assert oodscope.evaluate_scores(known.score, novel.score).auroc > 0.85 and novel.score.max() < math.log(6)
    with pytest.raises(OodscopeError, match="differ in their classes"):
        oodscope.Ensemble(["a.safetensors", oodscope.train("mlp", "novel.npz", epochs=1)])
