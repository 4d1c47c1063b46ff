"""Tables and text files, as people really save them."""

import csv
import io
import json

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from synthetic import sound

from oodscope import OodscopeError, Table
from oodscope.data.batches import Columns, Reading
from oodscope.data.classes import Classes
from oodscope.data.opening import open_data
from oodscope.data.tables.numbers import parse

TEXTS = ["my café order, again", 'the "new" one; it’s late', "first line\nsecond line", "=1+1 is not a formula"] * 2
LABELS = ["007", "NA", "007", "7"] * 2
NUMBERS = [[1.5, -2000.25], [0.125, 3.0], [7.0, 1e-05], [2.5, 1234.5]] * 2


def read(data, **reading):
    batches = list(open_data(data, Reading(**reading)).batches)
    inputs = [row for b in batches for row in (b.inputs.tolist() if torch.is_tensor(b.inputs) else b.inputs.values)]
    return inputs, None if batches[0].labels is None else batches[0].labels.tolist(), batches[0].unreadable


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


HEADER, ROWS = ["text", "label"], [list(row) for row in zip(TEXTS, LABELS, strict=True)]
CLEAN = as_csv([HEADER, *ROWS])
TEXT_FILES = {
    "clean.csv": CLEAN.encode(),
    "semicolons.CSV": as_csv([HEADER, *ROWS], delimiter=";").encode(),
    "tabs.tsv": as_csv([HEADER, *ROWS], delimiter="\t").encode(),
    "hint.csv": ("sep=;\n" + as_csv([HEADER, *ROWS], delimiter=";")).encode(),
    "mark.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "windows.csv": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "title.csv": ("Tickets, March 2026\n\n" + CLEAN).encode(),
    "padded title.csv": ("Tickets,\n,\n" + CLEAN).encode(),
    "blank rows.csv": as_csv([HEADER, [], *ROWS[:3], ["", " "], *ROWS[3:], []]).encode(),
    "header case.csv": CLEAN.replace("text,label", " Text ,LABEL").encode(),
    "reordered.csv": as_csv(row[::-1] for row in [HEADER, *ROWS]).encode(),
    "other names.csv": CLEAN.replace("text,label", "What they wrote,Team").encode(),
    "extra columns.csv": as_csv([["", *HEADER, "when"], *([i, *r, "2026-01-02"] for i, r in enumerate(ROWS))]).encode(),
    "lines.jsonl": "\n\n".join(json.dumps({"label": label, "text": text}) for text, label in ROWS).encode(),
}


@pytest.mark.parametrize("name", TEXT_FILES)
def test_every_text_table_gives_the_clean_rows(name, tmp_path):
    (tmp_path / name).write_bytes(TEXT_FILES[name])
    assert read(tmp_path / name) == (TEXTS, LABELS, {})


def test_workbooks_parquet_frames_and_datasets(tmp_path):
    frame, book = pd.DataFrame(ROWS, columns=HEADER), openpyxl.Workbook()
    frame.to_parquet(tmp_path / "t.parquet")
    for row in [["Tickets"], [], HEADER, *ROWS]:
        book.active.append([7.0 if cell == "7" else cell for cell in row])
    for (cell,) in book.active["A1:A11"]:
        cell.data_type = "s"
    book.save(tmp_path / "t.xlsx")
    dataset = datasets.Dataset.from_pandas(frame).class_encode_column("label")
    for data in (tmp_path / "t.parquet", tmp_path / "t.xlsx", frame, dataset, dataset.to_iterable_dataset()):
        assert read(data) == (TEXTS, LABELS, {})
    book.create_sheet("Notes").append(["x"])
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(OodscopeError, match="sheets Sheet, Notes"):
        read(tmp_path / "t.xlsx")
    assert read(Table(tmp_path / "t.xlsx", sheet="sheet"))[0] == TEXTS


def european(value):
    return f"{value:,}".translate(str.maketrans(".,", ",."))


@pytest.mark.parametrize(("spell", "separator"), [(str, ","), (european, ";"), (european, ","), ("{:,}".format, ",")])
def test_numbers_in_any_spelling(spell, separator, tmp_path):
    rows = [[i, *map(spell, row), label] for i, (row, label) in enumerate(zip(NUMBERS, "abababab", strict=True))]
    (tmp_path / "t.csv").write_text(as_csv([["id", "width", "height", "kind"], *rows], delimiter=separator))
    assert read(tmp_path / "t.csv") == (NUMBERS, list("abababab"), {})


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_any_number_survives_either_spelling(value):
    assert parse(f"{value:,}", ".") == parse(european(value), ",") == value


def test_columns_are_matched_by_name_to_those_fitted(tmp_path):
    (tmp_path / "t.csv").write_text("extra,HEIGHT,Width\n9,2,1\n9,,3\n9,4,5,6\n9,n/a,7\n")
    fitted = Columns(["width", "height"], "kind", "numbers")
    inputs, _, unreadable = read(tmp_path / "t.csv", columns=fitted, labels=False)
    assert inputs[0] == [1, 2] and list(unreadable) == [1, 2, 3]
    assert "column HEIGHT" in unreadable[1] and "4 cells" in unreadable[2]
    with pytest.raises(OodscopeError, match="no column depth"):
        read(tmp_path / "t.csv", columns=Columns(["width", "depth"], None, "numbers"))


def test_embeddings_in_one_column_or_an_array(tmp_path):
    vectors = np.float32(NUMBERS)
    frame = pd.DataFrame({"vector": vectors.tolist()})
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_csv(tmp_path / "t.csv")
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True, double_precision=15)
    np.save(tmp_path / "t.npy", vectors)
    np.savetxt(tmp_path / "bare.csv", vectors, delimiter=",")
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(read(path, batch_size=3)[0], vectors, rtol=1e-6, err_msg=path.name)


def test_bad_rows_keep_their_place(tmp_path):
    (tmp_path / "t.jsonl").write_text('{"text": "one two"}\n{"text": \n{"text": " "}\n{"Text": "three \\ud83d"}\n')
    inputs, _, unreadable = read(tmp_path / "t.jsonl")
    assert inputs[3] == "three ?" and "not JSON (line 2" in unreadable[1] and unreadable[2] == "is empty"


def test_plain_text_is_one_input_a_line(tmp_path):
    (tmp_path / "t.txt").write_bytes('\ufefftext, first\r\n\r\n"second\u2028half\r\nphoto.jpg'.encode())
    assert read(tmp_path / "t.txt") == (["text, first", '"second\u2028half', "photo.jpg"], None, {})


def test_a_column_of_paths_is_relative_to_its_table(photos, tmp_path):
    (tmp_path / "pictures").mkdir()
    photos[0][0].save(tmp_path / "pictures/a.png")
    (tmp_path / "t.csv").write_text("photo,label\npictures\\a.png,x\npictures/b.png,y\n")
    inputs, labels, unreadable = read(tmp_path / "t.csv")
    assert inputs[0].tobytes() == photos[0][0].tobytes() and labels == ["x", "y"] and "No such file" in unreadable[1]


def test_a_dataset_of_pictures(photos):
    dataset = datasets.Dataset.from_dict({"image": [image for image, _ in photos[:2]], "label": [0, 1]})
    assert [image.tobytes() for image in read(dataset)[0]] == [image.tobytes() for image, _ in photos[:2]]


@pytest.mark.parametrize("suffix", ["wav", "FLAC", "ogg", "mp3"])
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44_100, 2)])
def test_sounds_in_any_format(suffix, rate, channels, tmp_path):
    samples = sound("hum", 0, rate)
    soundfile.write(tmp_path / f"a.{suffix}", np.stack([samples] * channels, axis=1), rate)
    (tmp_path / f"b.{suffix}").write_text("not a sound")
    (tmp_path / ".DS_Store").write_text("")
    (clip, _), _, unreadable = read(tmp_path)
    assert clip.rate == rate and np.corrcoef(clip.samples[: len(samples)], samples)[0, 1] > 0.99
    assert list(unreadable) == [1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("text,label\n", "empty"),
        ("label\nbilling\ndelivery\n", "no column holds"),
        ("subject,body\nlate parcel,it never came\nbad bill,charged me twice\n", "subject, body.*--input-column"),
        ("text,team,urgency\n" + "a b,x,low\nc d,y,high\n" * 3, "team, urgency.*--label-column"),
        ("a;b\n1,234;2,500\n3,100;4,000\n", "--decimal"),
        ('text,label\n"never closed,x\nnext one,y\n', "line 2"),
        ("where is my parcel today please,delivery\nwhy was I charged twice for it,billing\n", "no header"),
    ],
)
def test_an_ambiguous_table_is_refused(content, message, tmp_path):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(OodscopeError, match=message):
        read(tmp_path / "t.csv")


def test_options_settle_what_is_ambiguous(tmp_path):
    (tmp_path / "t.csv").write_text("a;b;c\n1,234;2,500;1\n3,100;4,000;2\n")
    assert read(Table(tmp_path / "t.csv", ["B", "a"], "c", decimal=",")) == ([[2.5, 1.234], [4, 3.1]], ["1", "2"], {})


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "npy", "docx"])
def test_a_damaged_or_unknown_file_is_refused(suffix, tmp_path):
    (tmp_path / f"t.{suffix}").write_text("text,label\n")
    with pytest.raises(OodscopeError, match=r"truncated|Cannot read"):
        read(tmp_path / f"t.{suffix}")


@pytest.mark.parametrize(
    ("name", "content", "inputs", "labels"),
    [
        ("r.csv", '"text","label"\n"1","hi there","a"\n"2","bye now","b"\n', ["hi there", "bye now"], ["a", "b"]),
        ("quotes.tsv", 'text\tlabel\n"great film\ta\nmonitor 27"\tb\n', ['"great film', 'monitor 27"'], ["a", "b"]),
        ("excel.txt", "text\tlabel\nhi there\ta\n", ["hi there"], ["a"]),
        ("one column.csv", "Export\n\ntext\nhi, there\nreview\n", ["hi, there", "review"], None),
        (
            "label review.csv",
            "Words,Team\nlook at it,review\npay it now,bill\nread it too,review\npay me back,bill\n",
            ["look at it", "pay it now", "read it too", "pay me back"],
            ["review", "bill"] * 2,
        ),
        ("spectra.csv", "400,410,species\n" + "1.5,2,a\n2.5,3,b\n" * 2, [[1.5, 2], [2.5, 3]] * 2, ["a", "b"] * 2),
        ("ids.csv", "CustomerID,a,label\n1,1.5,x\n2,2.5,y\n", [[1.5], [2.5]], ["x", "y"]),
        (
            "sparse.csv",
            "Words,file,label\none two,,a\nthree four,x.png,b\nfive six,,a\n",
            ["one two", "three four", "five six"],
            list("aba"),
        ),
    ],
)
def test_odd_tables(name, content, inputs, labels, tmp_path):
    (tmp_path / name).write_text(content)
    assert read(tmp_path / name) == (inputs, labels, {})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("reset my password\nwhere is my card\n", "no header"),
        ("a,b,sick\n" + "".join(f"{i}.5,{i}.25,{i % 2}\n" for i in range(9)), "sick may be the label"),
        ("a,label\n" + "".join(f"{i},{i}.5\n" for i in range(9)), "holds no classes"),
    ],
)
def test_a_doubtful_header_or_label_is_refused(content, message, tmp_path):
    test_an_ambiguous_table_is_refused(content, message, tmp_path)


def test_later_files_are_read_as_the_fitted_one_was(tmp_path):
    (tmp_path / "t.csv").write_text("sales;share\n4.150;3\n")
    assert read(tmp_path / "t.csv", columns=Columns(["sales", "share"], None, "numbers", decimal=","))[0] == [[4150, 3]]
    (tmp_path / "t.csv").write_text("Subject,Status\nmy card is lost,open\n")
    with pytest.raises(OodscopeError, match="no column Body"):
        read(tmp_path / "t.csv", columns=Columns(["Body"], None, "text"))


def test_a_missing_text_keeps_its_row():
    for texts in (["a b", None, "c d"], pd.Series(["a b", None, "c d"])):
        assert read(texts)[2] == {1: "is empty"}


def test_an_accent_may_be_spelt_in_either_way(tmp_path):
    whole, apart = "caf\xe9", "cafe\u0301"
    (tmp_path / "t.csv").write_text(f"text,{apart}\none two,{whole}\nthree four,{apart}\n", encoding="utf-8")
    assert read(Table(tmp_path / "t.csv", label=whole, encoding="utf-8"))[1] == [whole, whole]
    assert Classes(("tea", apart), False).find(np.array([whole])).tolist() == [1]


def test_row_numbers_are_no_input_even_if_nothing_else_is_left(tmp_path):
    (tmp_path / "t.csv").write_text("id,label\n1,a\n2,b\n3,a\n4,b\n")
    with pytest.raises(OodscopeError, match="no column holds usable input"):
        read(tmp_path / "t.csv")
