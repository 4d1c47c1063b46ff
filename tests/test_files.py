"""Image folders and .npz files, as people really save them."""

import numpy as np
import pytest
import torch
from PIL import Image

import oodscope
from oodscope import OodscopeError
from oodscope.data.batches import Reading
from oodscope.data.opening import open_data

PIXELS = np.random.default_rng(0).integers(256, size=(4, 6, 8), dtype=np.uint8)
EXPECTED = torch.tensor(PIXELS[:, None] / 255).float()


def read(path, **form):
    batches = list(open_data(path, Reading(kind="tensor", **form)).batches)
    return torch.cat([batch.inputs for batch in batches]), batches[0]


def rotated(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


SAVERS = {
    "plain.png": lambda image, path: image.save(path),
    "upper case.PNG": lambda image, path: image.save(path, "png"),
    "colour.bmp": lambda image, path: image.convert("RGB").save(path),
    "palette.gif": lambda image, path: image.convert("P").save(path),
    "alpha.png": lambda image, path: image.convert("RGBA").save(path),
    "cmyk.tif": lambda image, path: image.convert("CMYK").save(path),
    "lossless.webp": lambda image, path: image.save(path, lossless=True),
    "16 bits.png": lambda image, path: Image.fromarray(np.asarray(image).astype(np.uint16) * 257).save(path),
    "rotated.png": rotated,
    "rotated.tif": rotated,
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_kind_of_image_gives_the_same_pixels(name, tmp_path):
    SAVERS[name](Image.fromarray(PIXELS[0]), tmp_path / name)
    torch.testing.assert_close(read(tmp_path, channels=1)[0], EXPECTED[:1])


def test_a_folder_names_its_classes_and_skips_litter(tmp_path):
    names = ["cat/1.png", "cat/deep/2.png", "dog/3.png", "dog/._3.png", ".cache/4.png", "__MACOSX/5.png"]
    for name, pixels in zip(names, [*PIXELS, *PIXELS], strict=False):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / name)
    (tmp_path / "cat/Thumbs.db").write_text("")
    (tmp_path / "dog/broken.jpg").write_text("not an image")
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    inputs, batch = read(tmp_path)
    torch.testing.assert_close(inputs[:3], EXPECTED[:3])
    assert batch.labels.tolist() == ["cat", "cat", "dog", "dog"] and list(batch.unreadable) == [3]


def test_mixed_sizes_need_a_size_and_are_cropped_at_the_centre(tmp_path):
    Image.fromarray(PIXELS[0]).save(tmp_path / "a.png")
    Image.fromarray(np.pad(PIXELS[1], ((0, 0), (3, 3)))).save(tmp_path / "b.png")
    with pytest.raises(OodscopeError, match=r"differ in size.*--image-size"):
        read(tmp_path)
    torch.testing.assert_close(read(tmp_path, size=(6, 8))[0], EXPECTED[:2])


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": PIXELS, "labels": [0, 1, 0, 1], "classes": ["a", "b"]},
        {"Images": PIXELS[..., None], "LABELS": [[0.0], [1], [0], [1]], "classes": [b"a", b"b"]},
        {"images": np.asfortranarray(PIXELS[:, None]), "labels": list("abab"), "notes": np.array([{}])},
        {"images": (PIXELS / 255).astype(">f8"), "labels": list("abab")},
        {"images": np.repeat(PIXELS[..., None], 3, axis=3), "labels": list("abab")},
        {"X": EXPECTED.numpy(), "y": list("abab")},
    ],
)
def test_every_layout_of_npz_gives_the_same_batch(arrays, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    inputs, batch = read(tmp_path / "data.npz", channels=1)
    torch.testing.assert_close(inputs, EXPECTED)
    assert batch.labels.tolist() == list("abab")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": PIXELS}, "holds the arrays: arr_0"),
        ({"images": PIXELS, "inputs": PIXELS}, "exactly one"),
        ({"images": PIXELS.astype(int)}, "no agreed range"),
        ({"images": PIXELS[0]}, "H×W"),
        ({"images": np.uint8(3)}, "H×W"),
        ({"images": PIXELS, "labels": [0]}, "4 images but 1 labels"),
        ({"images": PIXELS, "labels": [0, 1, 2, 3], "classes": ["a"]}, "counted from 0"),
        ({"images": np.array([{}])}, "plain arrays"),
    ],
)
def test_a_bad_npz_is_refused(arrays, message, tmp_path):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(OodscopeError, match=message):
        read(tmp_path / "data.npz")


def test_a_damaged_oversized_or_missing_file_is_refused(tmp_path, monkeypatch):
    np.savez(tmp_path / "big.npz", images=PIXELS)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "big.npz").read_bytes()[:100])
    (tmp_path / "empty").mkdir()
    monkeypatch.setattr("oodscope.data.numpy_files.MOST_BYTES", 100)
    for name, message in {"big.npz": "more than", "cut.npz": "truncated", "empty": "empty", "x": "no file"}.items():
        with pytest.raises(OodscopeError, match=message):
            read(tmp_path / name)


def test_batches_of_which_only_some_have_labels_are_refused():
    rows = torch.eye(4)
    with pytest.raises(OodscopeError, match="Only some batches"):
        oodscope.extract(None, iter([(rows, torch.arange(4)), (rows,)]))
