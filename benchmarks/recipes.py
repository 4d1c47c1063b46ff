"""What the recipes without outliers gain: LeNet-5, ten epochs on the first 5,000 images of MNIST.

python benchmarks/recipes.py DATA_FOLDER [--seed N] [--device cuda] [RECIPE ...]
"""

import argparse
from pathlib import Path

import numpy as np
from timing import now
from torch import nn

import oodscope
from oodscope.detectors.base import detector_from
from oodscope.detectors.ensemble import MEASURES
from oodscope.models.networks import lenet5
from oodscope.perturb.corruptions import corrupted
from oodscope.studies.shelf import Form, Shelf
from oodscope.training.hardware import own_randomness

SCORES = {
    "plain": ("msp", "energy", "rotation", "gram", "rankfeat", "adascale", "adascale,variant=l"),
    "logit-norm": ("msp",),
    "randconv": ("msp",),
    "pixmix": ("msp",),
    "rotation": ("msp", "rotation"),
    "vos": ("energy", "vos"),
    "dropout": ("msp", *(f"mc-dropout,measure={measure}" for measure in MEASURES)),
    "ensemble": tuple(f"ensemble,measure={measure}" for measure in MEASURES),
}
NOVEL = ("notmnist", "fashion", "omniglot", "cifar10")


def trained(recipe, train, seed, device):
    if recipe == "ensemble":
        return oodscope.Ensemble([trained("plain", train, seed + 100 * member, device) for member in range(3)])
    if recipe != "dropout":
        return oodscope.train("lenet5", train, recipe, seed=seed, device=device)
    with own_randomness(seed):
        *body, hidden, head = lenet5()
    model = nn.Sequential(*body, nn.Dropout(), hidden, nn.Dropout(), head)
    return oodscope.train(model, train, seed=seed, device=device)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("recipes", nargs="*", help=f"any of: {' '.join(SCORES)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_intermixed_args()
    shelf, form = Shelf(arguments.data), Form(3, 28)
    images, labels = shelf.images("mnist-train", form, 5200)
    train, holdout = (images[:5000], labels[:5000]), (images[5000:], labels[5000:])
    known = {name: shelf.images(name, form, 1000) for name in ("mnist", "usps", "svhn")}
    with own_randomness(0):
        known["corrupted mnist"] = corrupted(known["mnist"][0]), known["mnist"][1]
    novel = {name: shelf.images(name, form, 500)[0] for name in NOVEL}
    for recipe in arguments.recipes or SCORES:
        start = now()
        model = trained(recipe, train, arguments.seed, arguments.device)
        accuracy = {name: (model(x.to(arguments.device)).argmax(1).cpu() == y) for name, (x, y) in known.items()}
        shares = ", ".join(f"{name} {right.float().mean():.1%}" for name, right in accuracy.items())
        print(f"{recipe} ({now() - start:.0f} s): accuracy {shares}", flush=True)
        for text in SCORES[recipe]:
            guard = oodscope.fit(model, train, holdout, detector_from(text))
            ordinary = guard.check(known["mnist"][0]).score
            areas = [oodscope.evaluate_scores(ordinary, guard.check(each).score).auroc for each in novel.values()]
            each = ", ".join(f"{name} {100 * area:.1f}" for name, area in zip(novel, areas, strict=True))
            print(f"    {text}: AUROC {100 * np.mean(areas):.1f} ({each})", flush=True)
