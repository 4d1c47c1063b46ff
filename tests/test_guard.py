import numpy as np
import pytest
import torch
from synthetic import assert_same_findings, clusters
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import oodscope
from oodscope import Features, OodscopeError
from oodscope.guard.conformal import Promise
from oodscope.guard.splitting import held_out


def test_the_three_verdicts(guard, model, digits):
    inputs = digits["test"][0]
    known, faded, novel = (guard.check(x) for x in (inputs, 0.15 + 0.75 * inputs, digits["novel"]))
    assert np.mean(known.verdict == "known") > 0.8
    assert np.mean(faded.verdict == "shifted") > 0.8
    assert np.mean(novel.verdict == "novel") > 0.5
    assert known.prediction.tolist() == model(inputs).argmax(dim=1).tolist()


FORMS = {
    "arrays": lambda x, y: (x.numpy().astype(np.float64), y.numpy().astype(np.uint8)),
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "collated batch": lambda x, y: [x, y],
    "dataset": lambda x, y: Subset(TensorDataset(x, y), range(len(x))),
    "samples": lambda x, y: list(zip(x, y.tolist(), strict=True)),
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), batch_size=37, shuffle=True),
    "generator": lambda x, y: zip(x.split(64), y.split(64), strict=True),
    "two batches": lambda x, y: list(zip(x.chunk(2), y.chunk(2), strict=True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same_guard(form, guard, model, digits):
    other = oodscope.fit(model, FORMS[form](*digits["train"]), FORMS[form](*digits["holdout"]))
    assert_same_findings(other.check(digits["test"]), guard.check(digits["test"][0]))


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (list("abcdef"), None),
        (list("fedcba"), list("fedcba")),
        ([1, 2, 3, 4, 5, 6], None),
        ([0, 2, 4, 6, 8, 10], None),
        (["0", "10", "2", "4", "6", "8"], None),  # as ImageFolder sorts them
        ([5, 4, 3, 2, 1, 0], [5, 4, 3, 2, 1, 0]),
    ],
)
def test_labels_are_matched_to_outputs(names, classes, guard, model, digits):
    train, holdout = ((x, np.array(names)[y]) for x, y in (digits["train"], digits["holdout"]))
    found, expected = (
        oodscope.fit(model, train, holdout, classes=classes).check(digits["test"]),
        guard.check(digits["test"]),
    )
    assert found.label.tolist() == [str(names[index]) for index in expected.prediction]
    np.testing.assert_allclose(found.score, expected.score, atol=1e-3)


@pytest.mark.parametrize("classes", [list("uvwxyz"), [3, 5, 7, 8, 9, 11]])
def test_classes_name_numbered_labels(classes, model, digits):
    found = oodscope.fit(model, digits["train"], digits["holdout"], classes=classes).check(digits["test"])
    assert found.label.tolist() == [str(classes[index]) for index in found.prediction]


def test_the_data_may_lack_a_class(model, digits):
    train, holdout = ((x[y != 2], y[y != 2]) for x, y in (digits["train"], digits["holdout"]))
    found, labels = oodscope.fit(model, train, holdout).check(digits["test"]), digits["test"][1].numpy()
    assert np.mean(found.prediction == labels) > 0.95
    assert np.mean(found.verdict[labels == 2] == "novel") > 0.5


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (list("bcdefa"), "near chance"),
        (list("abcdfe"), "out of order.*e as f, f as e"),
        (list("abcdee"), "6 outputs, but the data has 5 labels"),
    ],
)
def test_labels_out_of_order_are_refused(names, message, model, digits):
    train, holdout = ((x, np.array(names)[y]) for x, y in (digits["train"], digits["holdout"]))
    with pytest.raises(OodscopeError, match=message):
        oodscope.fit(model, train, holdout)


@pytest.mark.parametrize("detector", ["auto", "odin"])
def test_an_invalid_input_leaves_its_batch_alone(detector, model, digits):
    guard, inputs = oodscope.fit(model, digits["train"], digits["holdout"], detector), digits["test"][0][:9].clone()
    clean = guard.check(inputs)
    inputs[1, 0, 2, 2], inputs[4, 0, 0, 0], inputs[6] = torch.nan, -torch.inf, 3e38
    found, bad = guard.check(inputs), np.isin(np.arange(9), [1, 4, 6])
    assert (found.verdict == "invalid").tolist() == bad.tolist()
    assert found.score[~bad].tolist() == clean.score[~bad].tolist()
    assert np.isnan(found.p_value[bad]).all() and (found.prediction[bad] == -1).all()
    assert found.reason[[0, 1, 6]].tolist() == ["", "holds NaN or infinity", "makes the model give NaN or infinity"]


@pytest.mark.parametrize("size", [1e4, 1e15])
def test_a_wild_input_is_novel(size, guard, digits):
    assert set(guard.check(digits["test"][0][:20] * size).verdict) == {"novel"}


def spoiled(data):
    inputs = data[0].clone()
    inputs[280, 0, 0, 0] = torch.nan
    return inputs, data[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda t, h: {"train": spoiled(t), "holdout": h}, "training data, input 280 holds NaN"),
        (lambda t, h: {"train": t, "holdout": spoiled(h)}, "holdout, input 280 holds NaN"),
        (lambda t, h: {"train": (t[0][:0], t[1][:0]), "holdout": h}, "training data is empty"),
        (lambda t, h: {"train": t, "holdout": []}, "holdout is empty"),
        (lambda t, h: {"train": t[0].flatten(1), "holdout": h}, r"shape \(4, 64\)"),
        (lambda t, h: {"train": (t[0], t[1][:9]), "holdout": h}, "500 inputs but 9 labels"),
        (lambda t, h: {"train": t, "holdout": h[0][:18]}, "has 18 rows.*at least 19"),
        (lambda t, h: {"train": t, "holdout": h[0][:98], "false_alarm": 0.01}, "at least 99"),
        (lambda t, h: {"train": t, "holdout": h[0][:58], "assurance": 0.95}, "at least 59"),
        (lambda t, h: {"train": t, "holdout": t}, "holdout is the training data"),
        (lambda t, h: {"train": t, "holdout": t[0].flip(0)[:99].double()}, "holdout is the training data"),
        (lambda t, h: {"train": t}, "needs training data and a holdout"),
        (lambda t, h: {"train": t, "unseen": h}, "either"),
        (lambda t, h: {"unseen": h[0][:30]}, "at least 38"),
        (lambda t, h: {"train": t, "holdout": h, "false_alarm": 5}, "0.05 for 5%"),
        (lambda t, h: {"train": t, "holdout": h, "classes": ["a"]}, "6 outputs, but classes has 1"),
    ],
)
def test_bad_fitting_data_is_refused(arguments, message, model, digits):
    with pytest.raises(OodscopeError, match=message):
        oodscope.fit(model, **arguments(digits["train"], digits["holdout"]))


def test_another_shape_is_refused_even_if_the_model_takes_it():
    model = nn.Sequential(nn.Conv1d(1, 4, 3), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 2))
    short, long = torch.randn(60, 1, 10), torch.randn(60, 1, 12)
    with pytest.raises(OodscopeError, match=r"shape \(1, 12\).*shape \(1, 10\)"):
        oodscope.fit(model, short[:30], short[30:]).check(long)
    with pytest.raises(OodscopeError, match="holdout's have shape"):
        oodscope.fit(model, short, long)
    assert len(oodscope.fit(model, [short[:30], long], short[30:]).check(torch.randn(3, 1, 20))) == 3


def test_checking_nothing_is_refused(guard):
    with pytest.raises(OodscopeError, match="empty"):
        guard.check(torch.zeros(0, 1, 8, 8))


def test_rows_that_shape_the_detector_never_set_its_threshold(guard, model, digits):
    assert len(guard.calibration.scores) == 240  # a fifth of 300 scaled `auto`
    before = guard.check(digits["test"])
    assert_same_findings(guard.recalibrate(digits["holdout"]).check(digits["test"]), before)
    leaky = torch.cat([digits["holdout"][0], digits["train"][0][:50]])
    assert len(oodscope.fit(model, digits["train"], leaky, "msp").calibration.scores) == 300


def test_recalibrating_moves_thresholds_only(guard, digits):
    before = guard.check(digits["novel"])
    after = guard.recalibrate(digits["test"], false_alarm=0.01).check(digits["novel"])
    assert after.score.tolist() == before.score.tolist()
    assert (after.verdict == "novel").tolist() == (after.p_value <= 0.01).tolist()
    assert after.p_value.min() == 1 / (len(digits["test"][0]) + 1)


def test_recalibrating_on_training_data_is_refused_after_loading(tmp_path):
    train = clusters(30_000)  # more rows than the guard keeps hashes of
    oodscope.fit(None, train, clusters(100, seed=1), "mahalanobis").save(tmp_path / "g")
    with pytest.raises(OodscopeError, match="holdout is the training data"):
        oodscope.load(tmp_path / "g").recalibrate(train[4000:4200])


def test_a_detector_object_is_not_shared_between_guards():
    knn, rows = oodscope.detector("knn", k=3), clusters(20, seed=2)
    first = oodscope.fit(None, clusters(100), clusters(50, seed=1), knn)
    expected = first.check(rows)
    oodscope.fit(None, clusters(100, seed=5), clusters(50, seed=1), knn)
    assert_same_findings(first.check(rows), expected)


def test_a_model_trained_further_is_refused(guard, model, digits):
    model.load_state_dict(model.state_dict())
    guard.check(digits["test"])
    with torch.no_grad():
        model.head.bias += 1
    with pytest.raises(OodscopeError, match="weights have changed"):
        guard.check(digits["test"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("detector", ["auto", "odin"])
def test_half_precision_models(dtype, detector, model, digits):
    guard = oodscope.fit(model.to(dtype), digits["train"], digits["holdout"], detector)
    assert oodscope.evaluate(guard, digits["test"], novel=digits["novel"]).classic["novel"].auroc > 0.85


def test_bare_embeddings_get_a_gaussian_classifier():
    def named(features):
        return Features(features.embedding, labels=np.array(["w", "x", "y", "z"])[features.labels])

    guard = oodscope.fit(None, named(clusters(400)), named(clusters(200, seed=1)))
    fresh = named(clusters(200, seed=2))
    assert np.mean(guard.check(fresh).label == fresh.label_values()) > 0.97
    assert np.mean(guard.check(clusters(99, novel=True).embedding).verdict == "novel") > 0.9


def test_embeddings_without_labels_still_get_verdicts():
    guard = oodscope.fit(None, unseen=clusters(600).embedding.numpy())
    found = guard.check(clusters(99, novel=True).embedding)
    assert np.mean(found.verdict == "novel") > 0.9 and (found.prediction == -1).all()


@pytest.mark.parametrize("detector", ["auto", "odin"])
def test_unseen_data_is_split(detector, model, digits):
    guard = oodscope.fit(model, unseen=digits["holdout"], detector=detector, groups=np.arange(300) // 5)
    assert (guard.training_rows, len(guard.calibration.scores)) == (150, 120 if detector == "auto" else 150)
    assert np.mean(guard.check(digits["test"]).verdict == "novel") < 0.12


@pytest.mark.parametrize("seed", range(5))
def test_a_split_is_stratified_and_keeps_groups_and_duplicates_together(seed):
    labels = np.repeat([0, 1, 2], [300, 90, 10])
    assert np.bincount(labels[held_out(labels, np.arange(400), None, Promise(), 0.5, seed)]).tolist() == [150, 45, 5]
    groups, hashes = np.arange(400) // 8, np.random.default_rng(seed).integers(4000, size=400)
    apart = held_out(labels, hashes, groups, Promise(), 0.5, seed)
    sides = [np.flatnonzero(apart), np.flatnonzero(~apart)]
    assert sum(map(len, sides)) == 400 and min(map(len, sides)) > 100
    for links in (groups, hashes):
        assert not set(links[sides[0]]) & set(links[sides[1]])


def test_the_table_says_what_is_used_and_promised(guard):
    text = " ".join(str(guard).split())
    for part in ("fusing knn", "input of `head`", "at most 5%", "sample of 500 training feature rows"):
        assert part in text


def test_a_changed_batch_norm_or_layer_is_refused():
    for change in (lambda m: m.train()(torch.randn(9, 5) + 3), lambda m: m.__setitem__(2, nn.Linear(8, 3))):
        model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
        guard = oodscope.fit(model, unseen=torch.randn(60, 5))
        change(model)
        with pytest.raises(OodscopeError, match="weights have changed"):
            guard.check(torch.randn(2, 5))


def test_a_dataset_that_lacks_a_class_keeps_its_meaning(model, digits):
    def dataset(data, names):
        kept = torch.isin(data[1], torch.tensor(["abcdef".index(name) for name in names]))
        rows = Subset(TensorDataset(data[0][kept], data[1][kept].unique(return_inverse=True)[1]), range(kept.sum()))
        rows.dataset.classes = list(names)
        return rows

    guard = oodscope.fit(model, dataset(digits["train"], "abcdef"), dataset(digits["holdout"], "acdef"))
    assert oodscope.evaluate(guard, dataset(digits["test"], "bcf")).mistakes["known"].accuracy > 0.95


def test_training_features_extracted_again_are_not_a_holdout(model, digits):
    train = oodscope.extract(model, digits["train"])
    with pytest.raises(OodscopeError, match="holdout is the training data"):
        oodscope.fit(None, train, train.map(lambda values: values * 1.00001 if values.ndim == 2 else values))
    with pytest.raises(OodscopeError, match="must be raw inputs"):
        oodscope.fit(model, digits["train"], train)


def test_groups_are_refused_where_they_would_break_the_promise(model, digits):
    groups = np.arange(300) // 10
    with pytest.raises(OodscopeError, match="shuffle"):
        oodscope.fit(model, unseen=DataLoader(TensorDataset(*digits["holdout"]), 9, shuffle=True), groups=groups)
    with pytest.raises(OodscopeError, match="independent"):
        oodscope.fit(model, unseen=digits["holdout"], groups=groups, assurance=0.95)


def test_image_files_are_refused_where_the_fitted_tensors_had_another_range(model, digits, tmp_path):
    np.savez(tmp_path / "images.npz", images=np.zeros((2, 8, 8), np.uint8))
    guard = oodscope.fit(model, unseen=(digits["holdout"][0] * 255).byte(), preprocess=lambda x: x / 255)
    with pytest.raises(OodscopeError, match="another type or range"):
        guard.check(tmp_path / "images.npz")


def test_one_logit_treats_both_classes_alike():
    scores = oodscope.detector("energy").score(Features(logits=[[-8.0], [0.0], [8.0]]))
    assert scores[0] == scores[2] < scores[1]


def test_a_masked_class_leaves_confidence_alone():
    rows = clusters(600)
    noisy = Features(logits=rows.logits + 3 * torch.randn(600, 4), labels=rows.labels)
    masked = Features(logits=nn.functional.pad(noisy.logits, (0, 1), value=-1e9), labels=rows.labels)
    found = [oodscope.fit(None, each[:100], each[100:], "msp").check(each).confidence for each in (noisy, masked)]
    np.testing.assert_allclose(*found, atol=1e-3)


def test_a_constant_answer_is_near_chance_however_unbalanced_the_classes():
    rows = Features(logits=torch.randn(400, 3) + torch.tensor([9, 0, 0]), labels=np.tile([0] * 8 + [1, 2], 40))
    with pytest.raises(OodscopeError, match="near chance"):
        oodscope.fit(None, unseen=rows)


def test_a_stored_head_serves_later_embeddings():
    rows = clusters(300)
    guard = oodscope.fit(None, unseen=Features(rows.embedding, head=rows.head))
    assert guard.check(rows.embedding).prediction.tolist() == rows.logits.argmax(dim=1).tolist()


def test_checking_ignores_labels_and_takes_any_batches(guard, digits):
    inputs = digits["test"][0][:20]
    for data in ((inputs, torch.eye(20)), inputs.split(10), list(zip(inputs, range(20), strict=True))):
        assert_same_findings(guard.check(data), guard.check(inputs))


def test_preprocessing_may_not_change_the_number_of_rows(model, digits):
    guard = oodscope.fit(model, unseen=digits["holdout"], preprocess=lambda x: x.view(-1, 1, 8, 8))
    with pytest.raises(OodscopeError, match="as many rows"):
        guard.check(torch.rand(10, 1, 16, 16))
