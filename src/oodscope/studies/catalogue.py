"""The public image sets that the studies use, and where each can come from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

CORRUPTED = "corruptions generated here (noise, blur, fog, brightness, contrast, pixelation, JPEG), for {}"
XRAYS = ("xraynih-subset", "xrayhannover-all")
XRAY_NOTE = "NIH (non-COVID) and Hannover (COVID) X-rays, for BIMCV"


@dataclass(frozen=True)
class Download:
    """One of torchvision's data sets."""

    name: str
    options: Mapping[str, Any]
    substitute: str = ""
    classes: Mapping[int, int] | None = None
    """The classes to keep, each with its new number."""


@dataclass(frozen=True)
class Entry:
    """The sources of one set, in the order in which they are tried."""

    lists: tuple[str, ...]
    """The names that its OpenOOD list may have."""
    files: tuple[str, ...] = ()
    """`.npz` files, to be joined."""
    substitute: str = ""
    """What those files are, where they stand in for the real set."""
    download: Download | None = None
    corrupts: str | None = None
    """The set to make corrupted copies of."""
    part: tuple[float, float] = field(default=(0, 1), kw_only=True)
    """Which share of the shuffled files this set is."""


TRAIN, TEST = {"train": True}, {"train": False}
STL_AS_CIFAR = {0: 0, 1: 2, 2: 1, 3: 3, 4: 4, 5: 5, 6: 7, 8: 8, 9: 9}  # it has monkeys, and no frogs
IMAGENETTE_NOT_CIFAR = {label: label for label in (0, 2, 3, 4, 5, 7, 8, 9)}  # without its dogs and trucks

CATALOGUE = {
    "mnist-train": Entry(("train_mnist",), ("mnist-train",), download=Download("MNIST", TRAIN)),
    "mnist": Entry(("test_mnist",), ("mnist-test",), download=Download("MNIST", TEST)),
    "usps": Entry(("test_usps",), ("usps-test",), download=Download("USPS", TEST)),
    "svhn": Entry(("test_svhn",), ("svhn-test",), download=Download("SVHN", {"split": "test"})),
    "notmnist": Entry(
        ("test_notmnist",), ("notmnist-test",), download=Download("KMNIST", TEST, "Kuzushiji-MNIST, for notMNIST")
    ),
    "fashion": Entry(("test_fashionmnist",), ("fashionmnist-test",), download=Download("FashionMNIST", TEST)),
    "omniglot": Entry(("test_omniglot",), ("omniglot-background",)),
    "cifar10-train": Entry(
        ("train_cifar10",),
        ("cifar10-train-0", "cifar10-train-1"),
        "a sample of CIFAR-10's 50,000 training images",
        Download("CIFAR10", TRAIN),
    ),
    "cifar10": Entry(("test_cifar10",), ("cifar10-test",), download=Download("CIFAR10", TEST)),
    "cifar100-train": Entry(("train_cifar100",), ("cifar100-train",), download=Download("CIFAR100", TRAIN)),
    "cifar100": Entry(("test_cifar100",), ("cifar100-test",), download=Download("CIFAR100", TEST)),
    "cifar10c": Entry(("test_cifar10c",), ("cifar10c-test",), corrupts="cifar10"),
    "cifar100c": Entry(("test_cifar100c",), ("cifar100c-test",), corrupts="cifar100"),
    "imagenet10": Entry(
        ("test_imagenet10",),
        ("cinic10-imagenet",),
        "CINIC-10's ImageNet part, for ImageNet-10",
        Download("STL10", {"split": "test"}, "nine classes of STL-10, for ImageNet-10", STL_AS_CIFAR),
    ),
    "tin": Entry(
        ("test_tin",),
        ("tinyimagenet-val",),
        download=Download(
            "Imagenette",
            {"split": "val", "size": "160px"},
            "eight classes of Imagenette, for Tiny ImageNet",
            IMAGENETTE_NOT_CIFAR,
        ),
    ),
    "textures": Entry(
        ("test_texture", "test_textures"),
        ("dtd-subset",),
        "10 of DTD's 47 texture classes",
        Download("DTD", {"split": "test"}),
    ),
    "places": Entry(
        ("test_places365",),
        ("miniplaces-val",),
        "MiniPlaces, for Places365",
        Download("Places365", {"split": "val", "small": True}),
    ),
    "xray-train": Entry(("train_bimcv",), XRAYS, XRAY_NOTE, part=(0, 0.75)),
    "xray": Entry(("test_bimcv",), XRAYS, XRAY_NOTE, part=(0.75, 1)),
    "actmed": Entry(("test_actmed",), ("xraycohen-subset",), "Cohen et al.'s COVID X-rays, for ActMed"),
    "hannover": Entry(("test_hannover",)),  # as a file, it is part of the training data
    "ct": Entry(("test_ct",), ("chestct-mednist",), "MedNIST's chest CT, for the paper's CT scans"),
    "bones": Entry(("test_xraybone",), ("handxray-mednist",), "MedNIST's hand X-rays, for the paper's bone X-rays"),
}
