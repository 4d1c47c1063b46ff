import json

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from synthetic import clusters

import oodscope
from oodscope import OodscopeError

HOSTILE = '<img src=x onerror="document.title=1">$\\bad{$ [bold]'


@pytest.fixture
def sets(digits):
    inputs, labels = digits["test"]
    noisy = (inputs + 0.3 * torch.randn_like(inputs), labels)
    novel = {
        "near/digits": digits["novel"],
        "far/noise": torch.rand(90, 1, 8, 8),
        "far/flat": torch.rand(40, 1, 8, 8) / 9,
    }
    return {"known": digits["test"], "shifted": {"noisy": noisy}, "novel": novel}


def auroc(inside, outside):
    return roc_auc_score(np.repeat([0, 1], [len(inside), len(outside)]), np.concatenate([inside, outside]))


def test_the_protocols(guard, sets):
    found = oodscope.evaluate(guard, **sets)
    known, noisy = guard.check(sets["known"]).score, guard.check(sets["shifted"]["noisy"]).score
    novel = {name: guard.check(data).score for name, data in sets["novel"].items()}
    for protocol, pool in ((found.classic, known), (found.full_spectrum, np.concatenate([known, noisy]))):
        expected = {name: auroc(pool, scores) for name, scores in novel.items()}
        assert {name: protocol[name].auroc for name in novel} == pytest.approx(expected)
        assert protocol.means["far"]["auroc"] == pytest.approx((expected["far/noise"] + expected["far/flat"]) / 2)
    assert found.by_shifted_set["noisy"]["far/noise"].auroc == pytest.approx(auroc(noisy, novel["far/noise"]))


def test_verdicts_and_accuracy_per_set_and_class(guard, sets):
    inputs, labels = sets["shifted"]["noisy"]
    inputs[0] = torch.nan
    evaluation, found = oodscope.evaluate(guard, **sets, correct_only=True), guard.check(inputs)
    correct, checked = found.prediction == labels.numpy(), evaluation.sets["noisy"]
    assert checked.outcome.counts == found.counts() and checked.outcome.counts["invalid"] == 1
    assert checked.outcome.accuracy["all"] == correct[1:].mean() == evaluation.mistakes["noisy"].accuracy
    flagged_threes = (found.verdict == "novel") & (labels == 3).numpy()
    assert checked.by_class["3"].counts["novel"] == flagged_threes.sum()
    assert checked.by_class["3"].accuracy["novel"] == correct[flagged_threes].mean()
    assert evaluation.by_shifted_set["noisy"]["far/noise"].n_id == correct.sum()
    assert [e.row for e in checked.most_novel] == np.argsort(-found.score)[:12].tolist()
    saved = json.loads(json.dumps(evaluation.to_dict(), allow_nan=False))
    assert saved["classic"]["sets"]["far/noise"]["auroc"] == evaluation.classic["far/noise"].auroc


def test_bad_sets_are_refused(guard, digits):
    with pytest.raises(OodscopeError, match="set odd has labels that are not classes"):
        oodscope.evaluate(guard, digits["test"], shifted={"odd": digits["novel"]})
    with pytest.raises(OodscopeError, match="Two sets are named `a`"):
        oodscope.evaluate(guard, digits["test"], {"a": digits["test"]}, {"a": digits["novel"]})


def open_report(browser, evaluation, path, width=1200):
    """The page, once checked to load nothing else, raise no error and show every picture."""
    evaluation.write_html(path)
    page, requests, errors = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.goto(path.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()] and not errors
    assert page.evaluate("[...document.images].every(image => image.complete && image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


@pytest.mark.parametrize("width", [1200, 380])
def test_the_report_in_a_browser(browser, guard, sets, tmp_path, width):
    sets["novel"][HOSTILE] = sets["novel"].pop("far/flat")
    evaluation = oodscope.evaluate(guard, **sets)
    page = open_report(browser, evaluation, tmp_path / "report.html", width)
    charts = " ".join(page.locator(".charts h3").all_inner_texts())
    for chart in ("Novelty score histogram", "ROC", "Precision-recall", "Risk-coverage", "Reliability"):
        assert chart in charts
    assert page.locator(".gallery img").count() == 5 * 12
    assert page.title() == "oodscope report" and page.get_by_role("heading", name=HOSTILE).is_visible()
    row = page.locator("details", has_text="Classic").locator("tr", has_text="near/digits").inner_text()
    assert f"{100 * evaluation.classic['near/digits'].auroc:.1f}" in row
    assert HOSTILE.split()[-1] in str(evaluation)


@pytest.mark.parametrize("with_novel", [False, True])
def test_a_report_without_labels_inputs_or_shifted_sets(browser, tmp_path, with_novel):
    guard = oodscope.fit(None, unseen=clusters(200).embedding)
    novel = clusters(1, novel=True).embedding if with_novel else None
    page = open_report(
        browser, oodscope.evaluate(guard, clusters(50, seed=1).embedding, novel=novel), tmp_path / "r.html"
    )
    assert page.locator(".charts img").count() == (3 if with_novel else 1)
