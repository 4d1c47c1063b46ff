"""From a file to verdicts with no model given, and what `check` writes."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
from command import run
from sklearn.datasets import load_digits, load_wine
from sklearn.linear_model import LogisticRegression
from synthetic import assert_same_findings, tickets

import oodscope

HOSTILE = ["=1+1", "@SUM(A1)", "<script>document.title=1</script>", 'say "hi", then\rstop']


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("texts")
    pd.DataFrame(tickets("billing", "delivery"), columns=["Text", "Label"]).to_csv(root / "train.csv", index=False)
    texts = ["where is the parcel with my hat", " ", *HOSTILE, *(text for text, _ in tickets("weather", "music"))]
    pd.DataFrame({"id": range(len(texts)), "text": texts}).to_csv(root / "new.csv", index=False, quoting=csv.QUOTE_ALL)
    fitted = run("fit", root / "train.csv", "--out", root / "g")
    assert fitted.status == 0 and "accuracy 100.0%" in fitted.out
    return root


def test_every_format_has_the_same_rows_in_order(folder):
    for suffix in ("csv", "jsonl", "parquet"):
        assert run("check", folder / "g", folder / "new.csv", "--out", folder / f"out.{suffix}").status == 3
    with (folder / "out.csv").open(newline="") as file:
        from_csv = pd.DataFrame(csv.DictReader(file))
    from_json = pd.DataFrame(map(json.loads, (folder / "out.jsonl").read_text().splitlines()))
    from_parquet = pd.read_parquet(folder / "out.parquet")
    assert from_json.input[2:6].tolist() == from_parquet.input[2:6].tolist() == HOSTILE
    assert from_csv.input[2:6].tolist() == ["'=1+1", "'@SUM(A1)", *HOSTILE[2:]]
    assert from_csv.verdict.tolist() == from_json.verdict.tolist() == from_parquet.verdict.tolist()
    assert (from_json.label[0], from_json.reason[1]) == ("delivery", "is empty") and from_parquet.p_value.isna()[1]
    assert (from_json.verdict[6:] == "novel").mean() > 0.9


def test_standard_input(folder):
    result = run("check", folder / "g", "-", stdin="refund my payment, señor\n\nplay some jazz\n".encode())
    rows = list(csv.DictReader(io.StringIO(result.out)))
    assert [row["input"] for row in rows] == ["refund my payment, señor", "play some jazz"]
    assert (rows[0]["label"], rows[1]["verdict"]) == ("billing", "novel")


def test_the_review_page(folder, browser):
    options = ("--report", folder / "r.html", "--examples", folder / "train.csv")
    (folder / "few.txt").write_text("\n".join([HOSTILE[2], "will it rain on the parcel"]))
    assert run("check", folder / "g", folder / "few.txt", *options).status == 0
    page = browser.new_page()
    page.goto((folder / "r.html").as_uri())
    assert page.title() == "oodscope review" and page.get_by_text(HOSTILE[2]).is_visible()
    beside = page.locator(".led", has_text="will it rain").locator("blockquote").all_inner_texts()
    assert len(beside) == 4 and all("parcel" in text for text in beside)


def test_novel_inputs_group_into_their_classes():
    digits = load_digits()
    known, new = digits.target < 7, digits.data[digits.target >= 7]
    guard = oodscope.fit(None, unseen=(digits.data[known], digits.target[known]))
    truth = digits.target[digits.target >= 7]
    groups = [truth[[int(each.name.split()[1]) for each in group]] for group in oodscope.review(guard, new).groups()]
    assert {np.bincount(group).argmax() for group in groups} == {7, 8, 9}
    assert sum(np.bincount(group).max() for group in groups) > 0.9 * sum(map(len, groups))


def test_without_labels_there_are_still_verdicts():
    guard = oodscope.fit(None, unseen=[text for text, _ in tickets("billing", "delivery")])
    found = guard.check([text for text, _ in tickets("weather")])
    assert (found.verdict == "novel").mean() > 0.9 and set(found.label) == {""}


def test_a_numeric_table_ignores_units_and_column_order(tmp_path):
    wine = load_wine(as_frame=True).frame
    known, new = wine[wine.target < 2], wine[wine.target == 2].drop(columns="target")
    found = oodscope.fit(None, known[::2], known[1::2]).check(new)
    known, new = (frame.assign(ash=frame.ash * 1e4) for frame in (known, new))
    oodscope.fit(None, known[::2], known[1::2]).save(tmp_path / "g")
    assert_same_findings(oodscope.load(tmp_path / "g").check(new.iloc[:, ::-1]), found)
    assert np.median(found.p_value) < 0.1


def test_the_fitted_head_is_as_good_as_scikit_learns():
    rows, labels = load_digits(return_X_y=True)
    guard = oodscope.fit(None, (rows[:1000], labels[:1000]), (rows[1000:1100], labels[1000:1100]))
    theirs = LogisticRegression(max_iter=999).fit(rows[:1000], labels[:1000]).score(rows[1100:], labels[1100:])
    assert (guard.check(rows[1100:]).prediction == labels[1100:]).mean() > theirs - 0.01


def test_a_classifiers_stored_outputs_are_not_split_unasked(tmp_path):
    np.savez(tmp_path / "f.npz", logits=np.random.default_rng(0).normal(size=(60, 3)))
    assert "--holdout" in run("fit", tmp_path / "f.npz", "--out", tmp_path / "g").err
    assert run("fit", tmp_path / "f.npz", "--unseen", "--out", tmp_path / "g").status == 0
