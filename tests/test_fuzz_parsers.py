"""Damaged data files and option strings end in a clear error, or in rows that can be used."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow
import pytest
import soundfile
import torch
from fuzzing import assert_clear_errors, changed_json, damaged_bytes, sample
from PIL import Image
from pyarrow import parquet

from oodscope import OodscopeError, options
from oodscope.data.batches import Reading
from oodscope.data.image_lists import is_image_list, read_image_list
from oodscope.data.opening import open_data
from oodscope.detectors.base import REGISTRY, detector_from
from oodscope.models.networks import network_from
from oodscope.perturb.attacks import named_attack
from oodscope.recipes.base import RECIPES, recipes_from
from oodscope.studies.benchmarks.own import from_file

pytestmark = pytest.mark.filterwarnings("ignore")  # the libraries' own remarks on damaged files

PIXELS = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
RECORDS = [{"id": n, "text": f"order {n} is late, again", "label": "ab"[n % 2]} for n in range(4)]
ARRAYS = [
    {"images": PIXELS, "labels": np.arange(4) % 2, "classes": np.array(["a", "b"])},
    {"embedding": np.eye(4), "logits": np.eye(4)[:, :2], "labels": np.array(list("abab"))},
    {"inputs": np.eye(4), "labels": np.arange(4)},
    {"samples": np.arange(400, dtype=np.int16), "offsets": np.array([0, 100, 400]), "rate": np.array(8000)},
]


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def workbook(file):
    book = openpyxl.Workbook()
    for row in [RECORDS[0].keys(), *(record.values() for record in RECORDS)]:
        book.active.append(list(row))
    book.save(file)


def labelled_parquet(file):
    described = json.dumps({"info": {"features": {"label": {"names": ["a", "b"]}}}})
    table = pyarrow.Table.from_pylist([record | {"label": record["id"] % 2} for record in RECORDS])
    parquet.write_table(table.replace_schema_metadata({"huggingface": described}), file, store_schema=True)


def lines(records):
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


FILES = {
    "texts.csv": b'Tickets\n\nid,text,label\n1,"late, again",a\n2,a ""new"" one,b\n3,where is it,a\n4,no thanks,b\n',
    "numbers.csv": b"sep=;\nwidth;height;label\n1,5;2.000,25;a\n-3;4e2;b\n5;6;a\n7;8,125;b\n",
    "paths.tsv": b"path\tlabel\na.png\tx\na.png\ty\n",
    "vectors.csv": b'embedding,label\n"[1, 2.5]",a\n"[3, 4]",b\n',
    "texts.txt": "the first text\nand a second\n".encode("utf-16"),
    "texts.jsonl": lines(RECORDS),
    "vectors.jsonl": lines([{"embedding": [n, 0.5], "label": n % 2} for n in range(4)]),
    "numbers.jsonl": lines([{"width": n, "height": n / 3, "label": n % 2} for n in range(4)]),
    "texts.parquet": written(labelled_parquet),
    "texts.xlsx": written(workbook),
    "rows.npy": written(lambda file: np.save(file, np.eye(3, dtype=np.float32))),
    "rows.npz": written(lambda file: np.savez_compressed(file, **ARRAYS[1])),
    "sound.wav": written(lambda file: soundfile.write(file, np.zeros(20), 8000, format="wav")),
    "picture.png": written(lambda file: Image.fromarray(PIXELS[0]).save(file, "png")),
    "picture.tif": written(lambda file: Image.fromarray(PIXELS[0, :2, :2]).save(file, "tiff")),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.png").write_bytes(FILES["picture.png"])


def read(name, content):
    """A picture or sound that cannot be read keeps its row, which here counts as refusing it."""
    Path(name).write_bytes(content)
    batches = list(open_data(name, Reading()).batches)
    for batch in batches:
        assert all(part is None or len(part) == len(batch) for part in (batch.labels, batch.names))
    if any(batch.unreadable for batch in batches):
        raise OodscopeError("invalid rows")


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {member: archive.read(member) for member in archive.namelist() if "theme" not in member}


def zipped(members):
    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)

    return written(write)


@pytest.mark.parametrize("name", FILES)
def test_damaged_bytes(name):
    read(name, FILES[name])
    assert_clear_errors(damaged_bytes(FILES[name], 30), lambda content: read(name, content))


@pytest.mark.parametrize("name", ["texts.xlsx", "rows.npz"])
def test_damage_inside_a_sound_archive(name):
    members = unzipped(FILES[name])
    cases = (
        (f"{member}, {case}", zipped(members | {member: content}))
        for member in members
        for case, content in damaged_bytes(members[member], 6)
    )
    assert_clear_errors(cases, lambda content: read(name, content))


def test_a_false_row_number_in_a_workbook_ends_the_reading(monkeypatch):
    monkeypatch.setattr("oodscope.data.tables.formats.MOST_SHEET_ROWS", 1000)
    members, sheet = unzipped(FILES["texts.xlsx"]), "xl/worksheets/sheet1.xml"
    with pytest.raises(OodscopeError, match="rows past"):
        read("far.xlsx", zipped(members | {sheet: members[sheet].replace(b'<row r="5"', b'<row r="99999"')}))


@pytest.mark.parametrize(
    "record", [RECORDS[0], {"embedding": [1, 2]}, {"a": 1, "b": 2.5}, {"image": {"path": "a.png", "bytes": None}}]
)
def test_odd_values_in_records(record):
    cases = ((name, lines([make()] * odd + [record] * 3)) for name, make in changed_json(record) for odd in (1, 5))
    assert_clear_errors(sample(cases, 40), lambda content: read("odd.jsonl", content))


def test_odd_arrays():
    changes = [np.ravel, np.transpose, lambda a: a[None], lambda a: a.ravel()[:0], lambda a: a.ravel()[0], np.flip]
    changes += [
        lambda a, kind=kind: np.zeros(a.shape, kind) for kind in ("U2", "S2", "c8", "M8[D]", "?", "u8", "i4,i4")
    ]
    changes += [lambda a: np.full(a.shape, np.nan), lambda a: np.full(a.shape, -7), lambda a: np.zeros((10**12, 0))]
    cases = (
        (f"{key}, change {number}", arrays | {key: change(arrays[key])})
        for arrays in ARRAYS
        for key in arrays
        for number, change in enumerate(changes)
    )
    assert_clear_errors(cases, lambda arrays: read("odd.npz", written(lambda file: np.savez(file, **arrays))))


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_a_false_array_header_allocates_nothing(suffix):
    def attempt(shape):
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        array = written(lambda file: np.lib.format.write_array_header_1_0(file, header)) + bytes(64)
        read(f"false{suffix}", array if suffix == ".npy" else zipped({"inputs.npy": array}))

    shapes = [(10**8, 1), (10**30, 2), (-4, 4), (-1, 4), (2**62, 4), (10**12, 0)]
    assert_clear_errors(((shape, shape) for shape in shapes), attempt)


def test_image_lists():
    def attempt(content):
        (path := Path("list.txt")).write_bytes(content)
        is_image_list(path)
        files, labels = read_image_list(path, Path())
        assert len(files) == len(labels) and labels.min() >= -1

    assert_clear_errors(damaged_bytes(b"a.png 0\nsub/b c.png 12\r\nd.png -1\n", 60), attempt)


BENCHMARK = {
    "title": "Mine",
    "model": "mlp,width=4",
    "train": "a.png",
    "known": "a.png",
    "image_size": [8, 8],
    "mean": [0.5],
    "std": 2,
    "shifted": {"night": "a.png"},
    "novel": {"near": {"weeds": "a.png"}},
    "training": {"epochs": 1, "rate": 0.1, "optimiser": "sgd", "precision": "float32", "shift": 1, "flip": True},
}


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value).replace("NaN", "nan").replace("Infinity", "inf").replace("null", "1979-05-27")


def test_benchmark_files(monkeypatch):
    def attempt(content):
        (path := Path("own.toml")).write_bytes(content)
        from_file(path, "cpu")

    def file(content):
        return "".join(f"{key} = {toml(value)}\n" for key, value in content.items()).encode()

    def no_hub(name, *_):
        raise OodscopeError(f"There is no model {name}.")

    monkeypatch.setattr("oodscope.models.opening.open_pretrained", no_hub)
    attempt(file(BENCHMARK))
    cases = [(name, file(make())) for name, make in sample(changed_json(BENCHMARK), 100)]
    assert_clear_errors([*cases, *damaged_bytes(file(BENCHMARK), 60)], attempt)


def test_option_strings():
    def attack(text):
        name, settings = options.parse(text)
        named_attack(name, **settings)

    def network(text):
        with torch.device("meta"):
            (found := network_from(text)) and found.build((1, 8, 8), 2)

    owners = [(detector_from, name, kind().options) for name, kind in REGISTRY.items()]
    owners += [(recipes_from, name, kind().options) for name, kind in RECIPES.items()]
    owners += [(attack, "bim", ["epsilon", "steps"]), (network, "resnet18", ["width", "downsample"])]
    values = ["", "-1", "0", "0.5", "1e999", "nan", "9" * 400, "9" * 5000, "true", "none", "x", "x+", "\0", "²", "=,"]
    cases = [
        (f"{name},{option}={value:.20}", (build, f"{name},{option}={value}"))
        for build, name, known in owners
        for option in [*known, "name", "self"]
        for value in values
    ]
    assert_clear_errors(sample(cases, 1500), lambda case: case[0](case[1]))
