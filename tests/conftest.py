import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images

import oodscope
from oodscope.models.networks import demo_network

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def require(found, what):
    """Skip without it, except in CI, where everything must run."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return found


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    require(folder.is_dir(), "the data sets in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def tiny_data(shared_data, tmp_path_factory):
    """The real files, with the image sets cut short so that a whole study takes seconds."""
    folder = tmp_path_factory.mktemp("data")
    for path in shared_data.iterdir():
        arrays = dict(np.load(path)) if path.suffix == ".npz" else {}
        if "images" not in arrays:
            (folder / path.name).symlink_to(path)
            continue
        rows = 1500 if path.stem == "mnist-train" else 400 if "train" in path.stem else 120
        np.savez(
            folder / path.name, **{name: part if name == "classes" else part[:rows] for name, part in arrays.items()}
        )
    return folder


@pytest.fixture(scope="session", autouse=True)
def cache_apart(tmp_path_factory):
    """Studies share one cache, which is not the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OODSCOPE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    program = require(shutil.which("chromium") or shutil.which("google-chrome"), "Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="session")
def digits():
    """8×8 digits: 0 to 5 as train, holdout and test, and the others as novel."""
    data = load_digits()
    order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(1))
    images, labels = torch.tensor(data.images[:, None] / 16).float()[order], torch.tensor(data.target)[order]
    parts = (labels < 6).nonzero()[:, 0].tensor_split([500, 800])
    sets = {name: (images[rows], labels[rows]) for name, rows in zip(("train", "holdout", "test"), parts, strict=True)}
    return sets | {"novel": (images[labels >= 6], labels[labels >= 6])}


@pytest.fixture(scope="session")
def trained(digits):
    torch.manual_seed(0)
    return oodscope.train(demo_network(), digits["train"], epochs=20, optimiser="sgd", batch_size=32).state_dict()


@pytest.fixture
def model(trained):
    network = demo_network()
    network.load_state_dict(trained)
    return network.eval()


@pytest.fixture
def guard(model, digits):
    return oodscope.fit(model, digits["train"], digits["holdout"])


@pytest.fixture(scope="session")
def photos():
    """Crops of scikit-learn's two photographs, in mixed sizes, with the photograph as the class."""
    random, crops = np.random.default_rng(0), []
    for name, pixels in zip(("temple", "flower"), load_sample_images().images, strict=True):
        for top, left, height, width in random.integers([0, 0, 150, 150], [150, 250, 270, 380], (24, 4)):
            crops.append((Image.fromarray(pixels[top : top + height, left : left + width]), name))
    return crops
