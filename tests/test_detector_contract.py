"""What every registered detector must do."""

import numpy as np
import pytest
import torch
from synthetic import activations, assert_same_findings, clusters
from torch._subclasses import FakeTensorMode

import oodscope
from oodscope import Detector, Features, Needs, OodscopeError
from oodscope.detectors import REGISTRY, ModelDetector
from oodscope.detectors.base import detector_from

OF_SPECIAL_MODELS = {"ensemble", "mc-dropout", "vos"}  # test_model_detectors.py has such models
EVERY = sorted(set(REGISTRY) - OF_SPECIAL_MODELS)
ON_FEATURES = [name for name in EVERY if not issubclass(REGISTRY[name], ModelDetector)]
LEARNING = [name for name in ON_FEATURES if oodscope.detector(name).tensors()]
AFTER_RELU = {"ash", "dice", "gradnorm", "scale", "she", "weiper"}  # they presume that novel inputs activate less

pytestmark = pytest.mark.filterwarnings("ignore:.*(presumes an embedding|no correctly classified)")


def world_of(name):
    return activations if name in AFTER_RELU else clusters


@pytest.mark.parametrize("name", ON_FEATURES)
class TestOnFeatures:
    def test_scores_novel_rows_higher(self, name):
        world = world_of(name)
        fitted = oodscope.detector(name).fit(world(800))
        known, novel = fitted.score(world(200, seed=1)), fitted.score(world(200, seed=2, novel=True))
        assert oodscope.evaluate_scores(known, novel).auroc > 0.9

    def test_a_score_depends_on_its_row_alone(self, name):
        fitted, rows = oodscope.detector(name).fit(clusters(400)), clusters(30, seed=1)
        together = fitted.score(rows)
        fitted.score(clusters(50, novel=True))
        alone = torch.cat([fitted.score(rows[i : i + 1]) for i in range(30)])
        order = torch.randperm(30)
        torch.testing.assert_close(alone, together, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(fitted.score(rows[order]), together[order], rtol=1e-4, atol=1e-4)

    def test_a_nan_row_spoils_only_itself(self, name):
        fitted, rows = oodscope.detector(name).fit(clusters(400)), clusters(10, seed=1)
        clean = fitted.score(rows)
        for values in rows.matrices().values():
            values[0] = torch.nan
        scores = fitted.score(rows)
        assert scores[0].isnan() and torch.equal(scores[1:], clean[1:])

    def test_survives_saving(self, name, tmp_path):
        fitted, rows = oodscope.detector(name).fit(clusters(400)), clusters(30, seed=1)
        fitted.save(tmp_path / "d.safetensors")
        assert torch.equal(Detector.load(tmp_path / "d.safetensors").score(rows), fitted.score(rows))

    def test_refitting_forgets_and_inputs_stay_unchanged(self, name):
        train, rows = clusters(400), clusters(30, seed=1)
        refitted = oodscope.detector(name).fit(clusters(300, classes=3, width=8))
        refitted.score(clusters(5, classes=3, width=8))
        assert torch.equal(refitted.fit(train).score(rows), oodscope.detector(name).fit(train).score(rows))
        for used, fresh in ((train, clusters(400)), (rows, clusters(30, seed=1))):
            torch.testing.assert_close(used.matrices(), fresh.matrices(), rtol=0, atol=0)

    def test_keeps_no_view_of_its_training_rows(self, name):
        train, rows = clusters(400), clusters(30, seed=1)
        fitted = oodscope.detector(name).fit(train)
        before = fitted.score(rows)
        for values in (*train.matrices().values(), *train.head):
            values.zero_()
        assert torch.equal(fitted.score(rows), before)

    def test_ignores_autocast(self, name):
        expected = oodscope.detector(name).fit(clusters(400)).score(clusters(30, seed=1))
        with torch.autocast("cpu"):
            assert torch.equal(oodscope.detector(name).fit(clusters(400)).score(clusters(30, seed=1)), expected)

    @pytest.mark.parametrize("flaw", ["dead", "repeated", "few rows", "huge", "tiny", "half", "double", "offset"])
    def test_degenerate_features_still_separate(self, name, flaw):
        def spoil(features):
            weight, bias = features.head
            change = {
                "dead": lambda x: torch.cat([x, torch.zeros(len(x), 3)], dim=1),
                "repeated": lambda x: torch.cat([x, x], dim=1),
                "huge": lambda x: x * 1e4,
                "tiny": lambda x: x * 1e-4,
                "half": lambda x: x.half(),
                "double": lambda x: x.double(),
                "offset": lambda x: torch.cat([x, torch.full((len(x), 1), 3.3)], dim=1),
            }.get(flaw, lambda x: x)
            embedding = change(features.embedding)
            weight = weight / {"huge": 1e4, "tiny": 1e-4}.get(flaw, 1)
            head = torch.nn.functional.pad(weight, (0, embedding.shape[1] - weight.shape[1])), bias
            return Features(embedding, features.logits, features.labels, head=head, layers=[change(features.style)])

        width, rows = (32, 24) if flaw == "few rows" else (16, 800)
        fitted = oodscope.detector(name).fit(spoil(world_of(name)(rows, width=width)))
        known, novel = (fitted.score(spoil(world_of(name)(200, 4, width, 1, novel))) for novel in (False, True))
        assert known.isfinite().all() and novel.isfinite().all()
        if (name, flaw) != ("openmax", "few rows"):  # six rows a class have no tail
            assert oodscope.evaluate_scores(known, novel).auroc > 0.85

    def test_identical_rows_give_finite_scores(self, name):
        same = clusters(1)[[0] * 60].with_labels(np.arange(60) % 2)
        fitted = oodscope.detector(name).fit(same)
        assert fitted.score(same).isfinite().all() and fitted.score(clusters(20, novel=True)).isfinite().all()

    @pytest.mark.parametrize("names", [["d", "c", "b", "a"], [1, 2, 3, 4], [-1, 0, 7, 900]])
    def test_any_labels_will_do(self, name, names):
        train, rows = clusters(400), clusters(30, seed=1)
        renamed = oodscope.detector(name).fit(train.with_labels(np.array(names)[train.labels])).score(rows)
        torch.testing.assert_close(renamed, oodscope.detector(name).fit(train).score(rows), rtol=1e-4, atol=1e-4)

    def test_scoring_reads_no_value_in_python(self, name, monkeypatch):
        """As export needs. Fake tensors have shapes but no values, and are far quicker than a real export."""
        fitted, rows = oodscope.detector(name).fit(clusters(400)), clusters(30, seed=1)
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            assert fitted._score(rows.map(mode.from_tensor)).shape == (30,)

    def test_bad_features_are_refused(self, name):
        train = clusters(100)
        with pytest.raises(OodscopeError, match="empty"):
            oodscope.detector(name).fit(train[:0])
        other = Features(np.zeros((3, 5)), np.zeros((3, 9)), layers={"low": np.zeros((3, 2))})
        with pytest.raises(OodscopeError, match="shape"):
            oodscope.detector(name).fit(train).score(other)
        train.embedding[7, 0] = torch.inf
        with pytest.raises(OodscopeError, match=r"Row 7 .* NaN or infinity"):
            oodscope.detector(name).fit(train)


@pytest.mark.parametrize("name", [name for name in ON_FEATURES if Needs.LAYERS not in REGISTRY[name].needs])
def test_with_a_guards_own_head(name, tmp_path):
    world = world_of(name)
    train, holdout = ((rows.embedding, rows.labels) for rows in (world(400), world(200, seed=1)))
    outliers = world(50, seed=3, novel=True).embedding if REGISTRY[name].negatives == "required" else None
    guard = oodscope.fit(None, train, holdout, name, outliers=outliers)
    known, novel = (world(100, seed=2, novel=novel).embedding for novel in (False, True))
    assert oodscope.evaluate_scores(guard.check(known).score, guard.check(novel).score).auroc > 0.85
    guard.save(tmp_path / "guard.safetensors")
    assert_same_findings(oodscope.load(tmp_path / "guard.safetensors").check(novel), guard.check(novel))


@pytest.mark.parametrize("name", LEARNING)
def test_use_before_fitting_is_refused(name, tmp_path):
    with pytest.raises(OodscopeError, match="not fitted"):
        oodscope.detector(name).score(clusters(5))
    with pytest.raises(OodscopeError, match="not fitted"):
        oodscope.detector(name).save(tmp_path / "d.safetensors")


@pytest.mark.parametrize("name", sorted(set(EVERY) - set(ON_FEATURES)))
def test_a_detector_that_runs_the_model_refuses_features(name):
    for use in (oodscope.detector(name).fit, oodscope.detector(name).score):
        with pytest.raises(OodscopeError, match=r"oodscope\.fit"):
            use(clusters(5))


@pytest.mark.parametrize("name", EVERY)
def test_in_a_guard(name, model, digits, tmp_path):
    outliers = digits["novel"][0][:100] if REGISTRY[name].negatives == "required" else None
    guard, inputs = oodscope.fit(model, digits["train"], digits["holdout"], name, outliers=outliers), digits["test"][0]
    found = guard.check(inputs)
    unlike = 1 - inputs if name == "style" else digits["novel"][0][100:]
    least = 0.65 if name in ("ash", "dice") else 0.8  # they prune nine tenths of an embedding that is narrow already
    assert oodscope.evaluate_scores(found.score, guard.check(unlike).score).auroc > least
    assert_same_findings(guard.check(inputs[:20], batch_size=1), found[:20])
    guard.save(tmp_path / "guard.safetensors")
    assert_same_findings(oodscope.load(tmp_path / "guard.safetensors", model).check(inputs), found)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("kn", {}, "no detector `kn`.*knn"),
        ("knn", {"n": 3}, "no option `n`.*k, bank_size"),
        ("knn", {"k": 0}, "whole number"),
        ("knn", {"k": 101}, "only 100 rows"),
        ("energy", {"temperature": float("nan")}, "temperature"),
        ("vim", {"dimensions": 16}, "rank"),
        ("neco", {"dimensions": 16}, "rank"),
        ("neco", {"standardise": "maybe"}, "one of True, False"),
        ("ash", {"variant": "x"}, "one of p, b, s"),
        ("react", {"quantile": 90}, "from 0 to 1"),
        ("vra", {"low": 0.6, "high": 0.4}, "from 0.6 to 1"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(OodscopeError, match=message):
        oodscope.detector(name, **options).fit(clusters(100))


def test_fitting_together_gives_what_fitting_alone_does():
    train, rows, names = clusters(400), clusters(30, seed=1), [*ON_FEATURES, "knn,k=3"]
    for name, fitted in zip(names, oodscope.fit_together(names, train), strict=True):
        assert torch.equal(fitted.score(rows), detector_from(name).fit(train).score(rows)), name
    with pytest.raises(OodscopeError, match="list of detectors"):
        oodscope.fit_together("knn", train)


def test_a_missing_part_is_named():
    with pytest.raises(OodscopeError, match="needs head"):
        oodscope.detector("vim").fit(Features(np.ones((9, 3)), np.ones((9, 2))))


def test_a_detector_of_ones_own_is_one_class(model, digits, tmp_path):
    class Margin(Detector, name="margin", needs=Needs.LOGITS):
        weight: float = 1.0

        def _score(self, features):
            return self.weight * features.logits.topk(2).values.diff()[:, 0]

    try:
        oodscope.fit(model, digits["train"], digits["holdout"], Margin(weight=2.0)).save(tmp_path / "g")
        found = oodscope.load(tmp_path / "g", model).check(digits["test"])
    finally:
        del REGISTRY["margin"]
    top = model(digits["test"][0]).detach().sort().values
    np.testing.assert_allclose(found.score, 2 * (top[:, -2] - top[:, -1]), atol=1e-4)
