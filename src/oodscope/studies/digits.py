"""The DIGITS benchmark (Yang et al., arXiv:2204.05306): MNIST is known, other digits are shifted."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from oodscope.arrays import Array, as_array
from oodscope.data.batches import Reading
from oodscope.data.images import from_pixels
from oodscope.data.numpy_files import read_arrays
from oodscope.detectors import REGISTRY, ModelDetector, detector, fit_together
from oodscope.errors import OodscopeError, listing
from oodscope.evaluation import tables
from oodscope.evaluation.evaluate import Evaluation, evaluate
from oodscope.evaluation.protocols import Protocol
from oodscope.guard.fitting import fit
from oodscope.models.connecting import extract
from oodscope.models.networks import lenet5
from oodscope.models.normalize import Normalize
from oodscope.report.tables import Table, percent
from oodscope.storage import Json
from oodscope.training.loop import random_shift, train_classifier

TRAIN, KNOWN = "mnist-train", "mnist-test"
SHIFTED = {"usps": "usps-test", "svhn": "svhn-test"}
NOVEL = {
    "near/notmnist": "notmnist-test",
    "near/fashion": "fashionmnist-test",
    "far/textures": "dtd-subset",
    "far/cifar10": "cifar10-test",
    "far/tin": "tinyimagenet-val",
    "far/places": "miniplaces-val",
}
SETS_NOTE = (
    "tin is Tiny ImageNet. Substitutes: places is MiniPlaces, for Places365; textures is 10 of DTD's 47 classes. "
    "With these and the capped sets, figures are not comparable with published tables."
)
TEST_ROWS = 2000
HOLDOUT_SHARE = 1 / 12  # 5,000 of MNIST's 60,000
FORM = Reading(channels=3, size=(28, 28))
PREPROCESS = Normalize(0.5, 0.5)

Labelled = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Benchmark:
    settings: Json
    protocols: dict[str, dict[str, Protocol]]
    """By protocol, then by detector."""
    evaluation: Evaluation
    """Of the default guard."""

    def tables(self) -> Iterator[Table]:
        rows = [(name.replace("_", " "), str(value)) for name, value in self.settings.items()]
        yield Table("DIGITS", (), rows, SETS_NOTE, text_columns=2)
        yield from (_table(name, by_detector) for name, by_detector in self.protocols.items())
        yield tables.verdicts(self.evaluation)

    def to_dict(self) -> Json:
        results = {
            protocol: {
                name: {
                    "sets": {s: r.figures | {"auroc_interval": r.auroc_interval} for s, r in found.sets.items()},
                    "means": found.means,
                }
                for name, found in by_detector.items()
            }
            for protocol, by_detector in self.protocols.items()
        }
        return {"settings": self.settings, **results, "default_guard": self.evaluation.to_dict()}


def run_digits(folder: Path, epochs: int, seed: int, device: str) -> Benchmark:
    """Train LeNet-5 on MNIST, then score every registered detector under both protocols."""
    names = [TRAIN, KNOWN, *SHIFTED.values(), *NOVEL.values()]
    if missing := [f"{name}.npz" for name in names if not (folder / f"{name}.npz").is_file()]:
        raise OodscopeError(f"{folder} lacks {listing(missing, 10)}. Give the folder that holds the DIGITS files.")
    images, labels = _labelled(folder, TRAIN, None)
    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(labels)))
    holdout, train = ((images[rows], labels[rows]) for rows in order.tensor_split([round(HOLDOUT_SHARE * len(order))]))
    del images
    known = _labelled(folder, KNOWN, None)
    pool = {"known": (known[0][:TEST_ROWS], known[1][:TEST_ROWS])}
    pool |= {name: _labelled(folder, file, TEST_ROWS) for name, file in SHIFTED.items()}
    novel = {name: _images(read_arrays(folder / f"{file}.npz"), file, TEST_ROWS) for name, file in NOVEL.items()}

    model = train_classifier(
        lenet5, *train, epochs=epochs, seed=seed, device=device, prepare=lambda x: PREPROCESS(random_shift(x, 2))
    )
    guard = fit(model, train, holdout, preprocess=PREPROCESS)
    evaluation = evaluate(guard, pool["known"], {name: pool[name] for name in SHIFTED}, novel)
    scores = _scores(model, train, holdout, {name: data[0] for name, data in pool.items()} | novel)
    scores[guard.detector.name] = {name: each.scores() for name, each in evaluation.sets.items()}
    protocols = {
        protocol: {
            name: Protocol.of([by_set[each] for each in members], {each: by_set[each] for each in novel})
            for name, by_set in scores.items()
        }
        for protocol, members in (("classic", ["known"]), ("full-spectrum", list(pool)))
    }
    accuracy = float((guard.check(known[0]).prediction == as_array(known[1])).mean())
    settings = {
        "network": f"LeNet-5, {epochs} epochs, seed {seed}, on {device}",
        "preprocessing": f"RGB, 28×28, {PREPROCESS}",
        "training_rows": len(train[1]),
        "holdout_rows": len(holdout[1]),
        "test_rows": ", ".join(f"{name} {len(each.found):,}" for name, each in evaluation.sets.items()),
        "MNIST_accuracy": f"{accuracy:.2%} on all {len(known[1]):,} test images",
    }
    return Benchmark(settings, protocols, evaluation)


def _scores(
    model: nn.Module, train: Labelled, holdout: Labelled, sets: dict[str, Tensor]
) -> dict[str, dict[str, Array]]:
    """Each detector's scores on each set. All that read features share one forward pass."""
    every = [detector(name) for name in sorted(REGISTRY) if name != "auto"]
    features = {name: extract(model, images, preprocess=PREPROCESS) for name, images in sets.items()}
    fit_together([d for d in every if not isinstance(d, ModelDetector)], extract(model, train, preprocess=PREPROCESS))
    scores = {}
    for each in every:
        if isinstance(each, ModelDetector):
            guard = fit(model, train, holdout, each, preprocess=PREPROCESS)
            scores[each.name] = {name: guard.check(images).score for name, images in sets.items()}
        else:
            scores[each.name] = {name: as_array(each.score(rows)) for name, rows in features.items()}
    return scores


def _images(arrays: dict[str, Array], file: str, rows: int | None) -> Tensor:
    if "images" not in arrays:
        raise OodscopeError(f"{file}.npz has no array named `images`. Store the pixels under that name.")
    return from_pixels(arrays["images"][:rows], FORM)


def _labelled(folder: Path, file: str, rows: int | None) -> Labelled:
    arrays = read_arrays(folder / f"{file}.npz")
    images, labels = _images(arrays, file, rows), arrays.get("labels", np.zeros(0))[:rows]
    if labels.shape != images.shape[:1] or not np.isin(labels, range(10)).all():
        raise OodscopeError(f"{file}.npz needs an array `labels`, with the digit (0 to 9) of each image.")
    return images, torch.from_numpy(labels.astype(np.int64))


def _table(protocol: str, by_detector: dict[str, Protocol]) -> Table:
    rows = [
        (
            name,
            *(percent(found[each].auroc) for each in NOVEL),
            *(percent(found.means[g][metric]) for metric in ("auroc", "fpr95_id_positive") for g in ("near", "far")),
        )
        for name, found in by_detector.items()
    ]
    rankings = [ranking for found in by_detector.values() for ranking in found.sets.values()]
    widest = max(r.auroc_interval.high - r.auroc_interval.low for r in rankings) / 2
    note = (
        f"AUROC in percent against {rankings[0].n_id:,} in-distribution rows (chance 50; every set's 95% interval "
        f"is within about ±{percent(widest)}). near and far are means over sets. FPR95 is ID positive (chance 95)."
    )
    columns = ("Detector", *(name.partition("/")[2] for name in NOVEL), "near", "far", "FPR95 near", "FPR95 far")
    return Table(f"{protocol.capitalize()} protocol", columns, rows, note)
