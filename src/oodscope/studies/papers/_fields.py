"""The vision, text and speech problems of Hendrycks & Gimpel (arXiv:1610.02136), which two studies share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from oodscope.arrays import Array
from oodscope.metrics.ranking import Ranking
from oodscope.models.networks import network
from oodscope.studies.lab import Lab, Split
from oodscope.studies.papers._comparing import auroc_margin
from oodscope.studies.papers._speech import log_mel, mixed, read_clips
from oodscope.studies.papers._text import Vocabulary, averaged_words, read_texts
from oodscope.studies.shelf import Labelled
from oodscope.training.hardware import own_randomness

Figures: TypeAlias = dict[str, float]

HOLDOUT_SHARE, UNKNOWN_INTENTS_SHARE = 0.1, 0.2


@dataclass(frozen=True)
class Problem:
    name: str
    split: Split
    novel: Mapping[str, Tensor]
    trained: Callable[..., nn.Module]
    """From a seed, and any changes to the options of `oodscope.train`."""
    seeds: list[int]


def mnist(lab: Lab) -> Problem:
    sets = {"Omniglot": "omniglot", "notMNIST": "notmnist", "grey CIFAR-10": "cifar10"}
    problem = _images(lab, "MNIST", "mnist", sets, usual_seeds=3)
    random, shape = torch.Generator().manual_seed(0), problem.novel["grey CIFAR-10"].shape
    noises = {
        "Gaussian noise": torch.randn(shape, generator=random),
        "uniform noise": torch.rand(shape, generator=random),
    }
    return replace(problem, novel={**problem.novel, **noises})


def cifar(lab: Lab, classes: int) -> Problem:
    return _images(lab, f"CIFAR-{classes}", f"cifar{classes}", {"scenes": "places"}, usual_seeds=1)


def imdb(lab: Lab, with_padding: bool) -> Problem:
    note = "a sample of IMDB's training reviews"
    train, test = (read_texts(lab.shelf, name, note) for name in ("imdb-train", "imdb-test"))
    sets = {"customer reviews": "customerreview-test", "movie reviews": "moviereview-test"}
    novel = {title: read_texts(lab.shelf, name)[0] for title, name in sets.items()}
    return _texts(lab, "IMDB" if with_padding else "IMDB, padding masked", train, test, novel, with_padding)


def clinc(lab: Lab) -> Problem:
    note = "CLINC150, for the paper's newsgroups and Reuters topics"
    (texts, intents), (test_texts, test_intents), (out_of_scope, _) = (
        read_texts(lab.shelf, name, note) for name in ("clinc150-train", "clinc150-test", "clinc150oos-test")
    )
    shuffled = np.random.default_rng(0).permutation(np.unique(intents))
    known = shuffled[round(UNKNOWN_INTENTS_SHARE * len(shuffled)) :]
    trained, tested = np.isin(intents, known), np.isin(test_intents, known)
    novel = {"held-out intents": test_texts[~tested], "out of scope": out_of_scope}
    return _texts(
        lab, "CLINC150", (texts[trained], intents[trained]), (test_texts[tested], test_intents[tested]), novel
    )


def spoken_digits(lab: Lab) -> Problem:
    (clips, labels), (test_clips, test_labels) = (
        read_clips(lab.shelf, name, "spoken digits, for TIMIT") for name in ("fsdd-train", "fsdd-test")
    )
    words, _ = read_clips(lab.shelf, "asteriskwords-test")
    sounds, _ = read_clips(lab.shelf, "esc10-test", "ESC-10, for Aurora-2's noises")
    sets = {
        "digits in environmental noise": mixed(test_clips, sounds),
        "digits in babble": mixed(test_clips, words, voices=6),
        "other words": words,
        "environmental sound": sounds,
    }
    split = _split((log_mel(clips), labels), (log_mel(test_clips), test_labels))

    def trained(seed: int, **changes: Any) -> nn.Module:
        return lab.train(network("mlp"), split.train, epochs=20, rate=1e-3, batch_size=64, seed=seed, **changes)

    return Problem(
        "spoken digits", split, {title: log_mel(each) for title, each in sets.items()}, trained, lab.seeds(3)
    )


def figures_of(ranking: Ranking) -> Figures:
    areas = {name: getattr(ranking, name) for name in ("auroc", "aupr_in", "aupr_out")}
    return areas | {"chance_in": ranking.chance["aupr_in"], "margin": auroc_margin(ranking)}


def across(runs: Sequence[Figures], name: str) -> Array:
    """One figure of every run; NaN where a run has none, as for errors that were never made."""
    return np.array([figures.get(name, np.nan) for figures in runs])


def _images(lab: Lab, name: str, task_name: str, sets: Mapping[str, str], usual_seeds: int) -> Problem:
    task = lab.task(task_name)
    lab.shelf.require([task.train, task.test, *sets.values()], task.form)
    novel = {title: lab.shelf.images(each, task.form, task.test_rows)[0] for title, each in sets.items()}
    return Problem(name, lab.split(task), novel, partial(lab.trained, task), lab.seeds(usual_seeds))


def _texts(
    lab: Lab,
    name: str,
    train: tuple[Array, Array],
    test: tuple[Array, Array],
    novel: Mapping[str, Array],
    with_padding: bool = False,
) -> Problem:
    vocabulary, classes = Vocabulary(train[0]), np.unique(train[1])
    split = _split(
        *((vocabulary.encode(texts), torch.from_numpy(classes.searchsorted(labels))) for texts, labels in (train, test))
    )

    def trained(seed: int) -> nn.Module:
        with own_randomness(seed):
            model = averaged_words(len(vocabulary), len(classes), with_padding)
        return lab.train(model, split.train, epochs=8, rate=0.01, batch_size=64, seed=seed)

    return Problem(
        name, split, {title: vocabulary.encode(each) for title, each in novel.items()}, trained, lab.seeds(3)
    )


def _split(train: Labelled, test: Labelled) -> Split:
    inputs, labels = train
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(labels)))
    held, kept = order.tensor_split([round(HOLDOUT_SHARE * len(order))])
    return Split((inputs[kept], labels[kept]), (inputs[held], labels[held]), test)
