"""The detectors and recipes that work on a model, beside pytorch-ood's and the model's own pass.

python benchmarks/rerunning.py [--device cuda] [NAME ...]
"""

from functools import partial

import torch
from pytorch_ood import detector as peer
from pytorch_ood import loss as peer_loss
from pytorch_ood.augment.img.pixmix import PixMixDataset
from timing import median_seconds, report, run_cases
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.functional import to_pil_image

import oodscope
from oodscope.models.networks import resnet18
from oodscope.models.reductions import gram_sums, mean_without_rank_one
from oodscope.perturb.fractals import fractals
from oodscope.perturb.mixing import pixmix
from oodscope.recipes.vos import RecentGaussians

WIDTH = 16
IMAGES = torch.rand(728, 3, 32, 32, generator=torch.Generator().manual_seed(0))
TRAIN, HOLDOUT, QUERIES = (IMAGES[:500], torch.arange(500) % 10), IMAGES[500:600], IMAGES[600:]


def network(device):
    """ResNet-18 of a quarter of the width, with dropout before its head."""
    *body, head = resnet18(width=WIDTH)
    return nn.Sequential(*body, nn.Dropout(), head).to(device).eval()


def compare(work, model, name, theirs=None):
    """Ours is a guard's whole `check`, with its prediction, confidence, style score and verdict."""
    guard = oodscope.fit(model, TRAIN, HOLDOUT, name)
    contenders = {"oodscope": guard.check, **({"pytorch-ood": theirs} if theirs else {}), "forward pass": model}
    if name in ("gram", "rankfeat"):  # what any guard costs beyond the pass matters here
        contenders["guard with energy"] = oodscope.fit(model, HOLDOUT.flip(3), HOLDOUT, "energy").check
    for queries in (QUERIES, QUERIES[:1]):
        queries = queries.to(next(model.parameters()).device)
        runs = {name: torch.no_grad()(partial(each, queries)) for name, each in contenders.items()}
        report(f"{work}, batch {len(queries)}", median_seconds(runs, 3 if len(queries) > 1 else 30))


def gram(device):
    model = network(device)
    theirs = peer.Gram(model[5:], list(model[:5]), 10).to(device)
    fits = {
        "oodscope": partial(oodscope.fit, model, TRAIN, HOLDOUT, "gram"),
        "pytorch-ood": partial(theirs.fit, DataLoader(TensorDataset(IMAGES[:600], torch.arange(600) % 10), 128)),
    }
    report("gram, fit on 600 images", median_seconds(fits, 1))
    compare("gram", model, "gram", theirs)
    for shape in ((128, 64, 32, 32), (128, 512, 4, 4)):
        maps = torch.randn(shape, device=device).relu()
        sums = {
            "oodscope": partial(gram_sums, maps.flatten(2)),
            "pytorch-ood": lambda maps=maps: [peer.Gram._gram_vector(maps, order) for order in range(1, 6)],
        }
        report(f"Gram sums of {shape} maps", median_seconds(sums, 2))


def rankfeat(device):
    model = network(device)
    compare("rankfeat", model, "rankfeat", peer.RankFeat(lambda images: model[:5](images).contiguous(), model[5:]))
    for shape in ((128, 512, 4, 4), (32, 2048, 7, 7)):
        maps, theirs = torch.randn(shape, device=device).relu(), peer.RankFeat(None, lambda rest: rest.mean((2, 3)))
        removals = {
            "oodscope": partial(mean_without_rank_one, maps.flatten(2)),
            "pytorch-ood": partial(theirs.predict_feature_maps, maps),
        }
        report(f"Rank-one removal from {shape} maps", median_seconds(removals, 2))


def mc_dropout(device):
    model = network(device)
    compare("mc-dropout", model, "mc-dropout", peer.MCD(model, 30, "mean"))


def without_peer(device):
    for name in ("adascale", "rotation"):
        compare(name, network(device), name)
    compare("ensemble of three", oodscope.Ensemble([network(device) for _ in range(3)]), "ensemble")


def recipes(device):
    pictures = fractals(128, QUERIES[0])
    theirs = PixMixDataset(*([(to_pil_image(each), 0) for each in part] for part in (QUERIES, pictures)))
    mixes = {
        "oodscope": partial(pixmix, QUERIES.to(device), pictures.to(device)),
        "pytorch-ood": lambda: torch.stack([theirs[row][0] for row in range(128)]).to(device),
    }
    report("PixMix of 128 images", median_seconds(mixes, 5))
    rows, labels, head = torch.randn(128, 128, device=device), torch.arange(128, device=device) % 10, nn.Linear(128, 10)
    loss = peer_loss.VirtualOutlierSynthesizingRegLoss(nn.Linear(1, 2), nn.Linear(10, 1), head).to(device)
    loss._update_queues(torch.randn(10_000, 128, device=device), torch.arange(10_000) % 10)
    gaussians = RecentGaussians(10, 128, 1000).to(device)
    steps = {
        "oodscope": lambda: (gaussians.update(rows, labels), gaussians.outliers()),
        "pytorch-ood": lambda: (loss._update_queues(rows, labels), loss._sample_virtual_outliers()),
    }
    report("A step's virtual outliers, 10 × 128", median_seconds(steps, 3))


if __name__ == "__main__":
    run_cases(__doc__, [gram, rankfeat, mc_dropout, without_peer, recipes])
