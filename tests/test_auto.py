import numpy as np
import pytest
import torch
from command import run
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from synthetic import assert_same_findings, clusters, sound
from torch import nn

import oodscope
from oodscope import Features, OodscopeError
from oodscope.data.items import Clip
from oodscope.detectors.auto.allowance import allowed, fit_allowance
from oodscope.detectors.auto.lessons import reweighed, without_outclassed
from oodscope.detectors.auto.signals import favouring_independent_logits
from oodscope.perturb.sounds import restyle_sounds, sound_outliers
from oodscope.stats.probe import FOLDS, RIDGE, fit_probe
from oodscope.studies.shelf import Form, Shelf


def auroc(scorer, known, novel):
    score = (lambda rows: scorer.check(rows).score) if isinstance(scorer, oodscope.Guard) else scorer.score
    return roc_auc_score([0] * len(known) + [1] * len(novel), np.concatenate([score(known), score(novel)]))


def weights(auto):
    return {(name, reads): weight for name, reads, weight, _ in auto.explain().rows}


def test_the_score_is_the_weighted_sum_of_standardised_members():
    train, fresh = clusters(600, width=24), clusters(50, width=24, seed=1, novel=True)
    auto = oodscope.detector("auto").fit(train)
    shares = {"knn": 1, "mahalanobis++": 0.3, "relative-mahalanobis++": 0.15 * 0.4**0.7}
    shares |= dict.fromkeys(("msp", "max-logit"), 0.13 * 0.4**0.7)

    def standard(name):
        member = oodscope.detector(name, **{"k": 2} if name == "knn" else {}).fit(train)
        own, new = (member.score(rows).double().numpy() for rows in (train, fresh))
        own, new = (np.log1p(own), np.log1p(new)) if name.startswith("mahalanobis") else (own, new)
        low, median, high = np.quantile(own, [0.16, 0.5, 0.84])
        return (new - median) / ((high - low) / 2)

    votes = sum(share * standard(name).clip(min=-2) for name, share in shares.items()) / sum(shares.values())
    expected = votes + (standard("mahalanobis") - 1).clip(min=0)
    np.testing.assert_allclose(auto.score(fresh), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("width", [1, 2, 8, 64])
@pytest.mark.parametrize("factor", [4, 1000])
def test_a_known_direction_at_an_unknown_length_is_novel(width, factor):
    labels = torch.arange(1500) % 2
    rows = 10 + 5 * labels[:, None] * torch.eye(width)[0] + torch.randn(1500, width)
    guard = oodscope.fit(None, (rows[:800], labels[:800]), (rows[800:1300], labels[800:1300]))
    assert np.mean(guard.check(rows[1300:] * factor).verdict == "novel") > 0.98


def test_a_wider_cloud_about_the_same_centre_is_found():
    guard = oodscope.fit(None, torch.randn(2000, 64), torch.randn(500, 64))
    assert auroc(guard, torch.randn(500, 64), 1.5 * torch.randn(500, 64)) > 0.97


def test_a_column_that_the_network_ignores_still_counts():
    model = nn.Sequential(nn.Linear(6, 20), nn.ReLU(), nn.Linear(20, 20), nn.ReLU(), nn.Linear(20, 3))
    model[0].weight.data[:, 5] = 0
    train, holdout, known, novel = torch.randn(4, 500, 6)
    novel[:, 5] += 8
    guard, blind = (oodscope.fit(model, train, holdout, name) for name in ("auto", "knn"))
    assert ("scaled-knn", ":input") in weights(guard.detector)
    assert auroc(guard, known, novel) > 0.9 > 0.6 > auroc(blind, known, novel)


def test_a_tables_classes_each_have_their_own_correlations():
    mixings = torch.randn(2, 20, 20) * (torch.arange(20) < 10)[:, None] / 3

    def rows(mixing, mean):
        return torch.randn(600, 20) @ mixing + torch.randn(600, 20) / 10 + mean

    train, holdout, known = (torch.cat([rows(mixings[0], 0.3), rows(mixings[1], -0.3)]) for _ in range(3))
    labels, novel = torch.arange(1200) // 600, rows(mixings.mean(dim=0), 0) / 2
    guard, pooled = (oodscope.fit(None, (train, labels), (holdout, labels), name) for name in ("auto", "mahalanobis"))
    assert auroc(guard, known, novel) > 0.9 > 0.6 > auroc(pooled, known, novel)


@pytest.mark.parametrize(("classes", "inner"), [(2, True), (120, False)])
def test_inner_layers_count_where_classes_are_few(classes, inner):
    labels = torch.arange(1200) % classes
    layers = {name: torch.randn(1200, 20) for name in ("style", "early", "middle", "late")}
    auto = oodscope.detector("auto").fit(Features(torch.randn(1200, 20), labels=labels, layers=layers))
    assert {reads for _, reads in weights(auto)} == {"embedding", *(("middle", "late") if inner else ())}


def test_a_few_real_outliers_teach_it_what_they_look_like():
    def rows(count, offset=0.0):
        return torch.randn(count, 40) + offset * torch.ones(40)

    train, holdout, known, novel = rows(1000), rows(600), rows(500), rows(500, 0.4)
    alone, taught = (oodscope.fit(None, train, holdout, outliers=given) for given in (None, rows(40, 0.4)))
    assert auroc(taught, known, novel) > 0.85 > 0.8 > auroc(alone, known, novel)
    assert np.mean(taught.check(rows(4000)).verdict == "novel") < 0.09


def test_shifted_examples_make_their_style_shifted_and_leave_the_novel_novel():
    def restyled(count, seed):
        rows = clusters(count, width=24, seed=seed)
        rough = rows.embedding + 1.1 * torch.randn(count, 24)
        return Features(rough, head=rows.head, layers={"low": rows.style + 5})

    train, holdout, novel = clusters(800, width=24), clusters(800, width=24, seed=1), clusters(300, 4, 24, 2, True)
    alone, taught = (oodscope.fit(None, train, holdout, shifted=given) for given in (None, restyled(100, 3)))
    new = restyled(400, 4)
    assert np.mean(alone.check(new).verdict == "novel") > 0.5
    assert np.mean(taught.check(new).verdict == "shifted") > 0.8
    assert np.mean(taught.check(novel).verdict == "novel") > 0.95
    assert 0.02 < np.mean(taught.check(clusters(4000, width=24, seed=5)).verdict == "novel") < 0.085


def test_another_source_of_digits_is_shifted_where_a_bare_detector_calls_it_novel(shared_data):
    shelf, form = Shelf(shared_data), Form(1, 28)
    (images, labels), (usps, truth), (clothes, _) = (
        shelf.images(name, form, rows) for name, rows in (("mnist", 8000), ("usps", 500), ("fashion", 500))
    )
    train, holdout = (images[:6000], labels[:6000]), (images[6000:], labels[6000:])
    model = oodscope.train("lenet5", train, epochs=4, augment=oodscope.Augment(shift=2))
    auto, bare = (oodscope.fit(model, train, holdout, name) for name in ("auto", "mahalanobis++"))
    right = auto.check(usps).prediction == truth.numpy()
    assert (
        np.mean(auto.check(usps[right]).verdict == "novel") < np.mean(bare.check(usps[right]).verdict == "novel") - 0.1
    )
    assert np.mean(auto.check(clothes).verdict == "novel") > 0.7


def test_the_rehearsal_is_bounded_and_does_not_depend_on_the_order_of_the_rows(model, digits):
    passed = []
    handle = model.register_forward_pre_hook(lambda _, given: passed.append(len(given[0])))
    guard = oodscope.fit(model, digits["train"], digits["holdout"])
    handle.remove()
    rows = len(digits["train"][0]) + len(digits["holdout"][0])
    assert 1.9 * rows < sum(passed) < 2.1 * rows
    backwards = oodscope.fit(model, *([part.flip(0) for part in digits[name]] for name in ("train", "holdout")))
    assert_same_findings(backwards.check(digits["novel"]), guard.check(digits["novel"]))
    assert "synthetic outliers" in str(guard) and ("linear probe", "last layers") in weights(guard.detector)


def test_the_votes_sum_to_one_after_a_rehearsal_and_a_veto_keeps_its_weight(guard):
    auto = guard.detector
    assert len(auto.separations) and auto.weights[auto.floors > 0].tolist() == [1]
    assert auto.weights[auto.floors < 0].sum() == pytest.approx(1)


def test_excluded_changes_are_not_rehearsed(model, digits):
    brightest = []
    handle = model.register_forward_pre_hook(lambda _, given: brightest.append(given[0][..., 0, 0].mean()))
    styles = ["inversion", "colour", "Contrast", "lighting", "texture", "silhouette"]
    oodscope.fit(model, digits["train"], digits["holdout"], exclude=styles)
    plain = sorted(brightest)[-5]  # a few passes are of a synthetic input that identifies the model
    brightest.clear()
    oodscope.fit(model, digits["train"], digits["holdout"])
    handle.remove()
    assert sorted(brightest)[-5] > 1.5 * plain


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": ["color"]}, "colour"),
        ({"detector": "knn", "exclude": "colour"}, "Only `auto`"),
        ({"detector": "knn", "shifted": torch.randn(20, 16)}, "Only `auto`"),
        ({"shifted": torch.randn(5, 16)}, "5 shifted examples.*at least 10"),
        ({"shifted": torch.randn(50, 7)}, "another shape"),
    ],
)
def test_bad_lessons_are_refused(options, message):
    with pytest.raises(OodscopeError, match=message):
        oodscope.fit(None, torch.randn(200, 16), torch.randn(200, 16), **options)


def test_examples_from_the_command_line(tmp_path):
    for name, rows in {"data": torch.randn(600, 20), "out": torch.randn(30, 20) + 1}.items():
        np.save(tmp_path / name, rows.numpy())
    given = ["--outliers", tmp_path / "out.npy", "--out", tmp_path / "guard.safetensors"]
    assert run("fit", tmp_path / "data.npy", *given).status == 0
    assert "linear probe" in str(oodscope.load(tmp_path / "guard.safetensors").detector.explain())


def test_a_signal_that_points_the_wrong_way_is_dropped():
    known, novel = torch.randn(300, 3), torch.randn(300, 3) + torch.tensor([2.0, -1.0, 0.5])
    new, aurocs = reweighed(torch.ones(3), known, novel, synthetic=True)
    assert new[1] == 0 and new[0] > new[2] > 0 and new.sum() == pytest.approx(1)
    assert aurocs[1] == pytest.approx(roc_auc_score([0] * 300 + [1] * 300, torch.cat([known, novel])[:, 1]))


@pytest.mark.parametrize(
    ("aurocs", "expected"),
    [((0.93, 0.88, 0.74, 0.6), (0.2, 0.2, 0, 0.6)), ((0.99, 0.95, 0.91, 0.6), (0.1, 0.1, 0.5, 0.3))],
)
def test_a_signal_with_twice_its_best_rivals_error_is_dropped(aurocs, expected):
    rivals = torch.tensor([True, True, True, False])
    found = without_outclassed(torch.tensor([0.1, 0.1, 0.5, 0.3]), torch.tensor(aurocs), rivals)
    assert found.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("logits", "last", "classes", "gain"),
    [
        ([1, -1, -1, 1], "msp", 6, 1.5 * 0.45),
        ([1, -1, -1, 1], "msp", 3, 1.5 * 0.45 / 4),
        ([-1, -1, 1, 1], "msp", 50, 1.5 * 0.55),
        ([1, 1, -1, -1], "msp", 6, 0),
        ([0, 0, 0, 0], "msp", 6, 0),
        ([1, -1, -1, 1], "msp", 2, 0),
        ([1, -1, -1, 1], "gmm", 6, 0),
    ],
)
def test_a_top_logit_that_is_independent_of_the_distances_weighs_more(logits, last, classes, gain):
    ordinary = torch.tensor([[1.0, 1, -1, -1], logits, [0, 1, 2, 3]]).T
    found = favouring_independent_logits(torch.ones(3), ["mahalanobis++", "max-logit", last], ordinary, classes)
    assert found.tolist() == pytest.approx([1, 1 + gain, 1])


def test_the_allowance_by_hand():
    ordinary = torch.linspace(0, 100, 101)
    allowance = fit_allowance(ordinary, ordinary, torch.full((9,), 500.0), torch.tensor(194.0))
    scores = torch.tensor([50.0, 90, 142, 194, 196, 198, 300])
    assert allowed(scores, torch.full((7,), 95.0), allowance).tolist() == pytest.approx(scores.tolist())
    restyled = allowed(scores, torch.full((7,), 1e6), allowance)
    assert restyled.tolist() == pytest.approx([50, 90, 92, 94, 146, 198, 300], abs=1e-2)
    assert not len(fit_allowance(ordinary, ordinary, ordinary, torch.tensor(93.0)))
    for style in (100.0, 200.0, 1e9):
        assert (allowed(torch.arange(300.0), torch.full((300,), style), allowance).diff() > 0).all()


@pytest.mark.parametrize("width", [5, 200])
def test_the_probe_is_a_cross_validated_ridge_regression(width):
    rows, is_outlier, sources = torch.randn(80, width).double(), torch.arange(80) >= 40, torch.arange(80) // 2
    probe, held_out = fit_probe(rows, is_outlier, sources)
    scale = rows.std(dim=0) + rows.std(dim=0).mean() / 10
    standard, folds = (rows - rows.mean(dim=0)) / scale, sources % FOLDS
    ridge = Ridge(RIDGE * width, fit_intercept=False)
    fits = np.stack(
        [ridge.fit(standard[folds != f], 2 * is_outlier[folds != f] - 1).coef_.copy() for f in range(FOLDS)]
    )
    np.testing.assert_allclose(probe * scale, fits.mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(held_out - rows.mean(dim=0) @ probe, (standard.numpy() * fits[folds]).sum(1), atol=1e-5)


def test_scaled_neighbours_against_a_plain_formula():
    bank, queries = torch.randn(300, 4) * torch.tensor([1e-3, 1, 1e3, 5]) + 7, torch.randn(600, 4) + 7
    mean, deviation = bank.double().mean(dim=0), bank.double().std(dim=0, correction=0)
    distances = torch.cdist((queries - mean) / deviation, (bank - mean) / deviation).sort().values
    found = oodscope.detector("scaled-knn").fit(Features(bank)).score(Features(queries))
    np.testing.assert_allclose(found, distances[:, :3].mean(dim=1), rtol=2e-3)


@pytest.mark.parametrize("length", [1, 3, 8000])
def test_changed_sounds(length):
    clips = [Clip(sound("chirp", seed)[:length].astype(np.float32), 16_000) for seed in range(20)]
    random = np.random.default_rng(0)
    for old, new in zip(clips, restyle_sounds(clips, random, exclude=["speed"]), strict=True):
        assert new.samples.shape == old.samples.shape and np.abs(new.samples).max() <= 1
    for old, new in zip(clips, sound_outliers(clips, random, exclude=["static"]), strict=True):
        np.testing.assert_array_equal(np.sort(new.samples), np.sort(old.samples))


def test_static_is_about_as_loud_as_the_sound_and_unrelated_to_it():
    clips = [Clip(sound("hum", seed).astype(np.float32), 16_000) for seed in range(10)]
    for old, new in zip(clips, sound_outliers(clips, np.random.default_rng(0), ["backwards", "shuffle"]), strict=True):
        assert 0.8 < new.samples.std() / old.samples.std() <= 1 and new.samples.dtype == np.float32
        assert abs(np.corrcoef(old.samples, new.samples)[0, 1]) < 0.1
