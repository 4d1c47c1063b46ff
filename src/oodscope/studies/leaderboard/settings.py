"""The settings: each is a model with its known, shifted and novel sets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from oodscope.models.pretrained.loading import DEFAULT_ENCODERS
from oodscope.recipes.base import recipes_from
from oodscope.studies.benchmarks.built_in import built_in
from oodscope.studies.benchmarks.problem import KNOWN, Problem
from oodscope.studies.benchmarks.scoring import HOLDOUT, TRAIN, Bench
from oodscope.studies.lab import Lab
from oodscope.studies.leaderboard import problems
from oodscope.studies.leaderboard.contest import CACHED_LAYERS


@dataclass(frozen=True)
class Setting:
    about: str
    problem: Callable[[Lab], Problem]
    recipe: str = "plain"
    held_out: bool = False
    """Whether it had no part in the development of `auto`."""

    def bench(self, lab: Lab) -> Bench:
        problem = self.problem(lab)
        return Bench(lab, problem, problem.model_for(lab, recipes_from(self.recipe), seed=0), CACHED_LAYERS)


def _open_embeddings(base: str, seed: int, lab: Lab) -> Problem:
    """From the features that another setting has cached."""
    features = SETTINGS[base].bench(lab).features
    parts: list[Any] = [(features[name].main, features[name].labels) for name in (TRAIN, HOLDOUT, KNOWN)]
    return problems.as_embeddings(problems.open_set(*parts, seed=seed))


RESNET = "timm/resnet18.a1_in1k"
IMAGENET_NOTE = "ImageNet is the source of the shifted CINIC-10 set and of Tiny ImageNet, and {}."

SETTINGS = {
    "digits": Setting("The DIGITS benchmark, with a LeNet-5 trained here.", partial(built_in, "digits")),
    "digits-robust": Setting(
        "DIGITS, with the convnet trained by shift-robust.", partial(built_in, "digits-convnet"), "shift-robust"
    ),
    "objects": Setting("The OBJECTS benchmark, with a narrow ResNet-18 trained here.", partial(built_in, "objects")),
    "objects-robust": Setting("OBJECTS, trained with shift-robust.", partial(built_in, "objects"), "shift-robust"),
    "objects-cnn": Setting(
        "OBJECTS on a frozen ResNet-18 at 128 pixels. " + IMAGENET_NOTE.format("the network was trained on it"),
        partial(problems.frozen_objects, encoder=RESNET, side=128),
    ),
    "xrays": Setting("The COVID benchmark's substitute X-rays. Not for clinical use.", partial(built_in, "covid")),
    "clinc150": Setting("150 intents on a frozen all-MiniLM-L6-v2. Out-of-scope queries are novel.", problems.clinc150),
    "sentiment": Setting(
        "DistilBERT, fine-tuned on SST-2. Customer reviews are shifted, and CLINC150 queries novel.", problems.sentiment
    ),
    "spoken-digits": Setting(
        "A frozen whisper-tiny encoder. A sixth speaker is shifted; other words are near, and ESC-10 sounds far.",
        problems.spoken_digits,
    ),
    "open-pixel-table": Setting("6 of 10 classes of 8×8 digits, as 64 columns for an MLP.", problems.open_pixel_table),
    "open-intents": Setting("90 of the 150 intents, as bare embeddings.", partial(_open_embeddings, "clinc150", 0)),
    "open-sound-table": Setting(
        "6 of the spoken digits, as 52 columns of band statistics, with no model.", problems.open_sound_table
    ),
    "objects-vit": Setting(
        "OBJECTS on a frozen DINOv2-small at 112 pixels. " + IMAGENET_NOTE.format("part of its pretraining data"),
        partial(problems.frozen_objects, encoder=DEFAULT_ENCODERS["image"], side=112),
    ),
    "open-objects": Setting(
        "6 of CIFAR-10's classes, as bare DINOv2 embeddings.", partial(_open_embeddings, "objects-vit", 1)
    ),
    "imdb": Setting(
        "Whole reviews on a frozen all-MiniLM-L6-v2. Movie Review sentences are shifted, and CLINC150 queries novel.",
        problems.imdb,
        held_out=True,
    ),
    "open-fashion": Setting(
        "6 of FashionMNIST's classes, on a frozen DINOv2-small at 112 pixels.",
        partial(problems.open_frozen, name="fashion", encoder=DEFAULT_ENCODERS["image"], side=112, seed=6),
        held_out=True,
    ),
    "open-cifar100": Setting(
        "60 of CIFAR-100's classes, with about ten training images each, on a frozen DINOv2-small at 112 pixels.",
        partial(problems.open_frozen, name="cifar100", encoder=DEFAULT_ENCODERS["image"], side=112, seed=7),
        held_out=True,
    ),
    "open-textures": Setting(
        "6 of 10 classes of DTD's textures, on a frozen ResNet-18 at 128 pixels.",
        partial(problems.open_frozen, name="textures", encoder=RESNET, side=128, seed=8),
        held_out=True,
    ),
    "open-spoken-digits": Setting(
        "6 of the spoken digits, as bare embeddings.", partial(_open_embeddings, "spoken-digits", 2), held_out=True
    ),
    "open-mnist": Setting("6 of MNIST's classes, with an MLP trained here.", problems.open_mnist, held_out=True),
    "open-letter-table": Setting(
        "6 of notMNIST's letters, as 49 columns of pooled pixels, with no model.",
        problems.open_letter_table,
        held_out=True,
    ),
}
