"""The classification tasks that the studies share, at two sizes: `paper`, for a GPU, and `small`, for two cores."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from oodscope.models.networks import Network, network
from oodscope.models.normalize import Normalize
from oodscope.studies.shelf import Form
from oodscope.training.augment import Augment


def fine_tuning(epochs: int | None) -> dict[str, Any]:
    """What changes in a training of that many `epochs` for a recipe that starts from its result."""
    return {
        "epochs": min(10, math.ceil(epochs / 5)) if epochs else 2,
        "optimiser": "sgd",
        "rate": 0.005,
        "warm_up": 0.0,
    }


@dataclass(frozen=True)
class Task:
    train: str
    test: str
    """Both are names in the catalogue."""
    form: Form
    holdout_share: float
    """Of the training set; never trained on."""
    network: Network
    training: Mapping[str, Any]
    """Options of `oodscope.train`."""
    test_rows: int | None = None
    """The most rows that a benchmark takes of each test set."""
    top_layer: str | None = None
    """What `sem` takes as its top features, if not the embedding."""

    @property
    def fine_tuning(self) -> dict[str, Any]:
        return fine_tuning(self.training["epochs"])

    def but(self, network: Network | None = None, test_rows: int | None = None, **training: Any) -> "Task":
        return replace(
            self, network=network or self.network, training={**self.training, **training}, test_rows=test_rows
        )


SGD = {"optimiser": "sgd", "rate": 0.1, "weight_decay": 5e-4, "batch_size": 128, "warm_up": 0.0}
CIFAR_SCALE = Normalize((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))
MNIST_LISTS = ("imglist/digits", "benchmark_imglist/mnist")

DIGITS = Task(
    "mnist-train",
    "mnist",
    Form(3, 28, MNIST_LISTS),
    1 / 12,
    network("lenet5"),
    SGD | {"epochs": 100, "augment": Augment(shift=4, flip=True), "preprocess": Normalize(0.5, 0.5)},
    top_layer="block3",
)
MNIST = Task(
    "mnist-train",
    "mnist",
    Form(1, 28, MNIST_LISTS),
    1 / 12,
    network("mlp"),
    {"epochs": 30, "rate": 1e-3, "weight_decay": 0, "batch_size": 128, "warm_up": 0.0, "preprocess": Normalize(0, 1)},
)
CIFAR10 = Task(
    "cifar10-train",
    "cifar10",
    Form(3, 32, ("imglist/objects", "benchmark_imglist/cifar10")),
    1 / 10,
    network("resnet18"),
    SGD | {"epochs": 100, "augment": Augment(shift=4, flip=True), "preprocess": CIFAR_SCALE},
)
CIFAR100 = replace(CIFAR10, train="cifar100-train", test="cifar100", form=Form(3, 32, ("benchmark_imglist/cifar100",)))
COVID = Task(
    "xray-train",
    "xray",
    Form(3, 224, ("imglist/covid",)),
    1 / 5,
    network("resnet18"),
    SGD
    | {"epochs": 200, "rate": 1e-4, "augment": Augment(shift=4, flip=True), "preprocess": Normalize(0.4907, 0.2697)},
)

NARROW = network("resnet18", width=16, downsample=2)
SHORT: dict[str, Any] = {"warm_up": 0.15, "test_rows": 2000}
SMALL_CIFAR: dict[str, Any] = SHORT | {
    "epochs": 28,
    "batch_size": 64,
    "weight_decay": 1e-3,
    "augment": Augment(2, True),
}

CONVNET_DIGITS = replace(DIGITS, network=network("convnet"), training={"epochs": 12, "rate": 4e-3}, top_layer=None)
"""For `shift-robust`, which needs a larger network than LeNet-5, and does its own augmenting."""

PRESETS = {
    "paper": {
        "digits": DIGITS,
        "digits-convnet": CONVNET_DIGITS.but(epochs=30),
        "mnist": MNIST,
        "cifar10": CIFAR10,
        "cifar100": CIFAR100,
        "covid": COVID,
    },
    "small": {
        "digits": DIGITS.but(**SHORT, epochs=10, rate=0.05, augment=Augment(shift=4)),
        "digits-convnet": CONVNET_DIGITS.but(**SHORT),
        "mnist": MNIST.but(**SHORT, epochs=10, rate=2e-3),
        "cifar10": replace(CIFAR10.but(NARROW, **SMALL_CIFAR), holdout_share=1 / 20),
        "cifar100": CIFAR100.but(NARROW, **SMALL_CIFAR),
        "covid": replace(COVID, form=replace(COVID.form, side=64)).but(
            network("resnet18", width=16, downsample=4), **SHORT, epochs=30, rate=0.02, batch_size=32
        ),
    },
}
