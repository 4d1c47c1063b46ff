import json

import numpy as np
import pytest
import torch
from command import run
from sklearn.metrics import roc_auc_score

import oodscope
from oodscope.studies.benchmarks.scoring import Bench, Run
from oodscope.studies.leaderboard.problems import open_set
from oodscope.studies.leaderboard.standing import Placements, Standing

SETTING = "open-pixel-table"  # its data comes with scikit-learn


def leaderboard(out, *words):
    done = run("leaderboard", "--settings", SETTING, "--out", out, "--epochs", 10, *words)
    assert done.status == 0, done.err
    return json.loads((out / "results.json").read_text())


def test_a_run_compares_auto_with_the_peers_best_and_scores_each_detector_once(tmp_path, monkeypatch):
    found = leaderboard(tmp_path, "--detectors", "auto msp knn mc-dropout")
    results = found["results"][SETTING]
    auroc = {name: each["auroc"] for name, each in results["detectors"].items()}
    assert auroc["msp"] == pytest.approx(auroc["MaxSoftmax"], abs=1e-4)
    assert auroc["auto"] > 0.8 and list(results["left_out"]) == ["mc-dropout"]
    best = max(each["auroc"] for each in results["detectors"].values() if each["peer"])
    assert found["auto_against_peer"]["all"]["error_ratio"] == pytest.approx((1 - auroc["auto"]) / (1 - best))
    assert "held out" not in found["auto_against_peer"]
    assert sum(results["verdicts"]["known"].values()) == pytest.approx(1)

    scored, scores = [], Bench.scores
    monkeypatch.setattr(Bench, "scores", lambda bench, chosen: scored.extend(chosen.values()) or scores(bench, chosen))
    even = leaderboard(tmp_path, "--detectors", "msp knn knn,k=3", "--rows", "even")["results"][SETTING]
    assert [each.options["k"] for each in scored] == [3]
    assert even["detectors"]["msp"]["auroc"] != auroc["msp"]


@pytest.mark.parametrize(("words", "remedy"), [(["--settings", "dgits"], "digits"), (["--rows", "all"], "even, odd")])
def test_unknown_names_are_refused_before_any_work(words, remedy):
    done = run("leaderboard", *words)
    assert done.status == 1 and remedy in done.err


def test_an_open_set_split_keeps_its_novel_classes_out_of_fitting():
    labels = torch.arange(100) % 10
    rows = labels[:, None].float(), labels
    problem = open_set(rows, rows, rows, seed=0)
    known, novel = (set(each.flatten().tolist()) for each in (problem.train[0], problem.novel["other-classes"]))
    assert len(known) == 6 and novel == set(range(10)) - known
    assert sorted(problem.holdout[1].unique().tolist()) == list(range(6))
    assert len({(x.item(), y.item()) for x, y in zip(*problem.pool["known"], strict=True)}) == 6


def test_the_mean_auroc_and_its_variance_match_scikit_learn_and_repeated_draws():
    random = np.random.default_rng(0)

    def draw():
        return random.normal(size=60).round(1), [random.normal(shift, size=80).round(1) for shift in (0.5, 1, 1.5)]

    pool, novel = draw()
    expected = np.mean([roc_auc_score([0] * 60 + [1] * 80, [*pool, *each]) for each in novel])
    assert Placements.of(pool, novel).mean == pytest.approx(expected)
    repeats = [Placements.of(*draw()) for _ in range(2000)]
    spread = np.var([each.mean for each in repeats])
    assert np.mean([each.variance for each in repeats]) == pytest.approx(spread, rel=0.1)


def test_one_novel_set_has_the_usual_interval_and_equal_rankings_no_lead():
    known, novel = np.random.default_rng(0).normal([[0], [1]], size=(2, 50))
    scores = {"a": {"known": known, "new": novel}, "b": {"known": 2 * known, "new": 2 * novel}}
    standing = Standing(Run("", 0, ["known"], scores=scores), [], {})
    assert standing.interval("a") == pytest.approx(oodscope.evaluate_scores(known, novel).auroc_interval)
    assert standing.lead("a", "b") == (0, (0, 0))
