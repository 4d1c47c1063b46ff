"""The three benchmarks of the full-spectrum paper (Yang, Zhou & Liu, arXiv:2204.05306), by their sets' names."""

from typing import NamedTuple

from oodscope.studies.benchmarks.problem import KNOWN, Problem
from oodscope.studies.lab import Lab


class Definition(NamedTuple):
    task: str
    shifted: tuple[str, ...]
    near: tuple[str, ...]
    far: tuple[str, ...]
    note: str
    optional: tuple[str, ...] = ()
    """Further shifted sets, used where the data has them."""


PAPERS_BENCHMARKS = {
    "digits": Definition(
        "digits",
        ("usps", "svhn"),
        ("notmnist", "fashion"),
        ("textures", "cifar10", "tin", "places"),
        "MNIST is known, and other sources' digits are shifted. tin is Tiny ImageNet.",
    ),
    "objects": Definition(
        "cifar10",
        ("cifar10c", "imagenet10"),
        ("cifar100", "tin"),
        ("mnist", "fashion", "textures", "cifar100c"),
        "CIFAR-10 is known, and its classes corrupted or from ImageNet are shifted. tin is Tiny ImageNet.",
    ),
    "covid": Definition(
        "covid",
        ("actmed",),
        ("ct", "bones"),
        ("mnist", "cifar10", "textures", "tin"),
        "Chest X-rays with and without COVID. Nothing here is for clinical use. In the substitute files each X-ray "
        "source holds one class, so a classifier can learn the source in place of the disease, and one patient may "
        "be in both the training and the test set.",
        optional=("hannover",),
    ),
}

BENCHMARKS = PAPERS_BENCHMARKS | {"digits-convnet": PAPERS_BENCHMARKS["digits"]._replace(task="digits-convnet")}


def require_data(name: str, lab: Lab) -> None:
    sets = BENCHMARKS[name]
    task = lab.task(sets.task)
    lab.shelf.require([task.train, task.test, *sets.shifted, *sets.near, *sets.far], task.form)


def built_in(name: str, lab: Lab) -> Problem:
    require_data(name, lab)
    sets, shelf = BENCHMARKS[name], lab.shelf
    task = lab.task(sets.task)
    train, holdout, test = lab.split(task)
    shifted = [*sets.shifted, *(each for each in sets.optional if shelf.has(each, task.form))]
    pool = {KNOWN: task.test} | {each: each for each in shifted}
    novel = {f"{group}/{each}": each for group in ("near", "far") for each in getattr(sets, group)}
    return Problem(
        name.upper(),
        sets.note,
        train,
        holdout,
        {role: shelf.images(each, task.form, task.test_rows) for role, each in pool.items()},
        {role: shelf.images(each, task.form, task.test_rows)[0] for role, each in novel.items()},
        task.network,
        task.training,
        task.fine_tuning,
        top_layer=task.top_layer,
        whole_known=test if task.test_rows and len(test[1]) > task.test_rows else None,
    )
