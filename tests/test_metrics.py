import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, norm
from sklearn import metrics

from oodscope import OodscopeError, evaluate_confidence, evaluate_scores
from oodscope.metrics.intervals import wilson

tied_scores = st.lists(st.integers(-4, 4) | st.floats(-4, 4), min_size=1, max_size=45)


def test_hand_worked_values():
    found = evaluate_scores([-0.9, -0.8, -0.6, -0.4], torch.tensor([-0.7, -0.4, -0.2], dtype=torch.float64))
    assert list(found.figures.values()) == pytest.approx([19 / 24, 41 / 48, 34 / 45, 2 / 3, 1 / 2, 3 / 4])
    assert (found.n_id, found.n_ood, found.chance["aupr_out"], found.tnr95) == pytest.approx((4, 3, 3 / 7, 1 / 3))


@given(tied_scores, tied_scores)
def test_ranking_equals_scikit_learn(id_scores, ood_scores):
    found, by_trapezoid = (evaluate_scores(id_scores, ood_scores, trapezoid=t) for t in (False, True))
    scores, is_ood = np.array(id_scores + ood_scores), np.repeat([False, True], [len(id_scores), len(ood_scores)])
    assert found.auroc == pytest.approx(metrics.roc_auc_score(is_ood, scores))
    for truth, ranked, aupr, fpr95 in (
        (is_ood, scores, "aupr_out", "fpr95_ood_positive"),
        (~is_ood, -scores, "aupr_in", "fpr95_id_positive"),
    ):
        fpr, tpr, _ = metrics.roc_curve(truth, ranked, drop_intermediate=False)
        precision, recall, _ = metrics.precision_recall_curve(truth, ranked)
        assert getattr(found, aupr) == pytest.approx(metrics.average_precision_score(truth, ranked))
        assert getattr(by_trapezoid, aupr) == pytest.approx(metrics.auc(recall, precision))
        assert getattr(found, fpr95) == pytest.approx(fpr[np.argmax(tpr >= 0.95)])
        assert found.detection_accuracy == pytest.approx(((tpr + 1 - fpr) / 2).max())


def test_infinite_scores_rank_and_inputs_stay_unsorted():
    id_scores = np.array([np.inf, 0, -np.inf])
    assert evaluate_scores(id_scores, [np.inf]).auroc == pytest.approx(2.5 / 3)
    assert id_scores[0] == np.inf


@pytest.mark.parametrize(("scores", "message"), [([], "empty"), ([1, np.nan], "NaN"), ([[1, 2]], "shape")])
def test_bad_scores_are_refused(scores, message):
    with pytest.raises(OodscopeError, match=message):
        evaluate_scores([0.0], scores)


def test_intervals_cover_the_truth():
    random = np.random.default_rng(0)
    runs = [evaluate_scores(random.normal(size=150), random.normal(1.5, size=100)) for _ in range(400)]
    auroc, fpr95 = norm.cdf(1.5 / 2**0.5), norm.cdf(norm.ppf(0.95) - 1.5)
    assert 0.92 < np.mean([run.auroc_interval.low < auroc < run.auroc_interval.high for run in runs]) < 0.98
    bounds = [run.intervals["fpr95_id_positive"] for run in runs[:40]]
    assert np.mean([low < fpr95 < high for low, high in bounds]) > 0.85
    assert np.mean([high - low for low, high in bounds]) < 0.35


def test_perfect_separation_still_has_a_width():
    found = evaluate_scores(np.zeros(100), np.ones(300)).intervals
    assert found["auroc"] == (0.97, 1) and found["fpr95_id_positive"] == (0, 0.03)


@pytest.mark.parametrize(("hits", "rows"), [(0, 10), (7, 50), (50, 50)])
def test_wilson_equals_scipy(hits, rows):
    assert wilson(hits, rows) == pytest.approx(binomtest(hits, rows).proportion_ci(method="wilson"))


def test_hand_worked_mistakes():
    found = evaluate_confidence([0.9, 0.8, 0.8, 0.5], [True, True, False, False], bins=2)
    aurc = (0 + 0.5 / 2 + 1 / 3 + 2 / 4) / 4  # the tied pair shares its error
    assert found.aurc == pytest.approx(aurc)
    assert found.e_aurc == pytest.approx(aurc - (1 / 3 + 2 / 4) / 4)
    assert found.ece == pytest.approx((0.5 + (2.5 - 2)) / 4)  # 0.5 falls in the lower bin
    assert (found.auroc, found.aupr_err, found.mean_confidence_of_errors) == pytest.approx((3.5 / 4, 5 / 6, 0.65))
    assert found.chance["aupr_err"] == 0.5


def test_rms_calibration_includes_the_most_confident_bin():
    confidence, correct = np.repeat([0.6, 0.9], [100, 150]), np.repeat([1, 0, 1, 0], [60, 40, 75, 75])
    assert evaluate_confidence(confidence, correct).rms_calibration_error == pytest.approx((0.6 * 0.4**2) ** 0.5)


@given(st.integers(0, 999))
def test_mistakes_ignore_the_order_of_ties(seed):
    random = np.random.default_rng(seed)
    confidence, correct, order = random.integers(5, size=330) / 4, random.random(330) < 0.7, random.permutation(330)
    one, other = evaluate_confidence(confidence, correct), evaluate_confidence(confidence[order], correct[order])
    assert (one.aurc, one.rms_calibration_error) == pytest.approx((other.aurc, other.rms_calibration_error))
    assert one.aupr_succ == pytest.approx(metrics.average_precision_score(correct, confidence))


def test_no_errors_leaves_the_ranking_undefined():
    found = evaluate_confidence([0.9, 0.7], [1, 1])
    assert np.isnan(found.auroc) and found.aurc == 0 and "auroc" not in found.intervals
