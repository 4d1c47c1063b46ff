"""The leaderboard's data and models, where they are not a built-in benchmark as it stands."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oodscope.arrays import Array
from oodscope.errors import OodscopeError
from oodscope.features import Features
from oodscope.models.networks import network
from oodscope.models.pretrained.loading import DEFAULT_ENCODERS
from oodscope.studies.benchmarks.built_in import built_in
from oodscope.studies.benchmarks.problem import KNOWN, Problem
from oodscope.studies.lab import Lab
from oodscope.studies.leaderboard.encoders import ImageEncoder
from oodscope.studies.papers._speech import RATE, log_mel, read_clips
from oodscope.studies.papers._text import read_texts
from oodscope.studies.shelf import Labelled

SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FROZEN_TRAINING_ROWS, FROZEN_TEST_ROWS = 5000, 1000
ENLARGING = {"batch_size": 32}  # the usual batch of such small inputs is too large once they are enlarged
KNOWN_SHARE = 0.6
"""Of the classes, in an open-set split."""


def frozen_objects(lab: Lab, encoder: str, side: int) -> Problem:
    objects = built_in("objects", lab)
    return replace(
        _trained_already(
            ImageEncoder(encoder, side, str(lab.device)),
            _first(objects.train, FROZEN_TRAINING_ROWS),
            _first(objects.holdout, FROZEN_TEST_ROWS),
            {name: _first(each, FROZEN_TEST_ROWS) for name, each in objects.pool.items()},
            {name: images[:FROZEN_TEST_ROWS] for name, images in objects.novel.items()},
        ),
        extraction=ENLARGING,
    )


def open_frozen(lab: Lab, name: str, encoder: str, side: int, seed: int) -> Problem:
    images, labels = lab.shelf.images(name, lab.task("cifar10").form, 2000)
    parts = ((images[rows], labels[rows]) for rows in _parts(len(labels), [0.5, 0.7]))
    return replace(
        open_set(*parts, seed=seed), model=ImageEncoder(encoder, side, str(lab.device)), extraction=ENLARGING
    )


def clinc150(lab: Lab) -> Problem:
    train, holdout, test = (_texts(lab, f"clinc150-{part}") for part in ("train", "val", "test"))
    return _trained_already(DEFAULT_ENCODERS["text"], train, holdout, {KNOWN: test}, {"out-of-scope": _queries(lab)})


def sentiment(lab: Lab) -> Problem:
    pool = {KNOWN: _texts(lab, "sst2-test", 1000), "customer-reviews": _texts(lab, "customerreview-test", 1000)}
    train, holdout = _texts(lab, "sst2-train", 3000), _texts(lab, "sst2-val")
    return _trained_already(SENTIMENT_MODEL, train, holdout, pool, {"queries": _queries(lab)})


def imdb(lab: Lab) -> Problem:
    texts, labels = _texts(lab, "imdb-train", 1500)
    train, holdout = ((_at(texts, rows), labels[rows]) for rows in _parts(len(labels), [2 / 3]))
    pool = {KNOWN: _texts(lab, "imdb-test", 500), "movie-review": _texts(lab, "moviereview-test", 500)}
    return _trained_already(DEFAULT_ENCODERS["text"], train, holdout, pool, {"queries": _queries(lab)})


def spoken_digits(lab: Lab) -> Problem:
    """The last speaker by name is the shifted set."""
    clips, labels, speakers = _spoken_digits(lab)
    stranger = speakers == max(speakers)
    usual = np.flatnonzero(~stranger)
    parts = [*(usual[rows] for rows in _parts(len(usual), [0.6, 0.8])), np.flatnonzero(stranger)]
    train, holdout, known, shifted = ((_sounds(_at(clips, rows)), labels[rows]) for rows in parts)
    files = {"near/words": "asteriskwords-test", "far/esc10": "esc10-test"}
    novel = {name: _sounds(read_clips(lab.shelf, file)[0]) for name, file in files.items()}
    return _trained_already(DEFAULT_ENCODERS["audio"], train, holdout, {KNOWN: known, "speaker": shifted}, novel)


def open_pixel_table(lab: Lab) -> Problem:
    from sklearn.datasets import load_digits

    pixels, labels = (torch.from_numpy(each) for each in load_digits(return_X_y=True))
    lab.shelf.used["8×8 digits"] = "scikit-learn's copy of the UCI optical digits", "", len(labels)
    parts = ((pixels[rows].float(), labels[rows]) for rows in _parts(len(labels), [0.4, 0.6]))
    return replace(open_set(*parts, seed=0), model=network("mlp", width=64, depth=2), training={"epochs": 40})


def open_sound_table(lab: Lab) -> Problem:
    """A row for each clip: every log-mel band's mean and deviation."""
    clips, labels, _ = _spoken_digits(lab)
    return _open_table(torch.cat(torch.std_mean(log_mel(clips)[:, 0], dim=2), dim=1), labels, seed=4)


def open_letter_table(lab: Lab) -> Problem:
    images, labels = lab.shelf.images("notmnist", lab.task("mnist").form)
    return _open_table(nn.functional.avg_pool2d(images, 4).flatten(1), labels, seed=5)


def _open_table(table: Tensor, labels: Tensor, seed: int) -> Problem:
    """Standardised on the known classes' training rows, as a guard does to a table, so that the peer gets the same."""
    parts = _parts(len(labels), [0.5, 0.7])
    deviation, mean = torch.std_mean(open_set(*((table[rows], labels[rows]) for rows in parts), seed=seed).train[0], 0)
    return as_embeddings(open_set(*(((table[rows] - mean) / deviation, labels[rows]) for rows in parts), seed=seed))


def open_mnist(lab: Lab) -> Problem:
    task = lab.task("mnist")
    train, holdout, test = lab.split(task)
    return replace(open_set(train, holdout, test, seed=3), model=task.network, training=task.training)


def open_set(train: Labelled, holdout: Labelled, test: Labelled, *, seed: int) -> Problem:
    """A random share of the classes stays known, and the others' test rows are novel."""
    classes = int(train[1].max()) + 1
    numbers = torch.from_numpy(np.random.default_rng(seed).permutation(classes))
    is_known = numbers < round(KNOWN_SHARE * classes)

    def known(inputs: Tensor, labels: Tensor) -> Labelled:
        return inputs[is_known[labels]], numbers[labels[is_known[labels]]]

    novel = {"other-classes": test[0][~is_known[test[1]]]}
    return _trained_already(None, known(*train), known(*holdout), {KNOWN: known(*test)}, novel)


def as_embeddings(problem: Problem) -> Problem:
    def stored(rows: Labelled) -> Features:
        return Features(embedding=rows[0], labels=rows[1])

    pool = {name: stored(each) for name, each in problem.pool.items()}
    novel = {name: Features(embedding=rows) for name, rows in problem.novel.items()}
    return _trained_already(None, stored(problem.train), stored(problem.holdout), pool, novel)


def _trained_already(
    model: Any, train: Any, holdout: Any, pool: Mapping[str, Any], novel: Mapping[str, Any]
) -> Problem:
    return Problem("", "", train, holdout, pool, novel, model, training=None, fine_tuning={})


def _first(rows: Labelled, count: int) -> Labelled:
    return rows[0][:count], rows[1][:count]


def _parts(count: int, cuts: Sequence[float]) -> list[Array]:
    """The row numbers, shuffled and cut at these shares."""
    return np.split(np.random.default_rng(0).permutation(count), [round(cut * count) for cut in cuts])


def _at(values: Sequence[Any], rows: Array) -> list[Any]:
    return [values[row] for row in rows]


def _texts(lab: Lab, name: str, most: int | None = None) -> tuple[list[str], Array]:
    """A sample in the file's order."""
    texts, labels = read_texts(lab.shelf, name)
    rows = np.sort(_parts(len(texts), [])[0][:most])
    return texts[rows].tolist(), labels[rows]


def _queries(lab: Lab) -> list[str]:
    return _texts(lab, "clinc150oos-test")[0]


def _spoken_digits(lab: Lab) -> tuple[list[Tensor], Tensor, Array]:
    """Both files together, since the official test set of 300 clips is too small to halve."""
    files = ("fsdd-train", "fsdd-test")
    clips, labels = zip(*(read_clips(lab.shelf, name) for name in files), strict=True)
    speakers = [_speakers(lab.shelf.file(f"{name}.npz")) for name in files]
    return [clip for part in clips for clip in part], torch.cat(labels), np.concatenate(speakers)


def _speakers(path: Path) -> Array:
    with np.load(path) as arrays:
        if "speakers" not in arrays:
            raise OodscopeError(f"{path} needs an array `speakers`, with a name for each clip.")
        return np.asarray(arrays["speakers"])


def _sounds(clips: Sequence[Tensor]) -> list[dict[str, Any]]:
    return [{"array": clip.numpy() / 2**15, "sampling_rate": RATE} for clip in clips]
