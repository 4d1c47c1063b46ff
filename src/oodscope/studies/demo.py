"""The whole product on scikit-learn's bundled 8×8 digits (Alpaydin & Kaynak, UCI), with no download."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from sklearn.datasets import load_digits
from torch import Tensor

from oodscope import storage
from oodscope.evaluation.evaluate import Evaluation, evaluate
from oodscope.guard.fitting import fit
from oodscope.models.networks import demo_network
from oodscope.recipes.train import train as train_model
from oodscope.training.hardware import own_randomness

KNOWN_CLASSES = 6
MODEL = "oodscope.models.networks:demo_network"


def run_demo(folder: Path) -> Evaluation:
    """Train on the digits 0 to 5, guard the network, and test it. Everything made is left in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = torch.tensor(digits.images[order, None] / 16).float(), torch.tensor(digits.target[order])
    rows = (labels < KNOWN_CLASSES).nonzero()[:, 0]
    train, holdout, test = ((images[part], labels[part]) for part in rows.tensor_split([560, 820]))
    restyled = _faded(test[0]), test[1]
    unseen = images[labels >= KNOWN_CLASSES], labels[labels >= KNOWN_CLASSES]

    with own_randomness(0):
        model = train_model(demo_network(), train, epochs=30, optimiser="sgd", batch_size=32)
    guard = fit(model, train, holdout)
    evaluation = evaluate(guard, test, shifted={"faded": restyled}, novel={"digits 6-9": unseen})

    guard.save(folder / "guard.safetensors")
    with storage.replacing(folder / "model.safetensors") as draft:
        draft.write_bytes(save({name: tensor.contiguous() for name, tensor in model.state_dict().items()}))
    sets = {"train": train, "holdout": holdout, "known": test, "faded": restyled, "unseen": unseen}
    for name, (pixels, truth) in sets.items():
        with storage.replacing(folder / f"{name}.npz") as draft, draft.open("wb") as file:
            np.savez_compressed(file, images=pixels[:, 0].numpy(), labels=truth.numpy())
    evaluation.write_html(folder / "report.html")
    return evaluation


def _faded(images: Tensor) -> Tensor:
    """The same digits as from a worn scanner: less contrast, on a grey ground."""
    return 0.15 + 0.75 * images
