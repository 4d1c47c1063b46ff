"""Fitting and scoring all the single-pass detectors that pytorch-ood has too, against its running them in turn.

python benchmarks/together.py [--device cuda] [NAME ...]
"""

import logging
from functools import partial

import torch
import torchvision
from detectors import CASES, clusters
from pytorch_ood import detector as library
from timing import median_seconds, report, run_cases
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import oodscope
from oodscope.studies.leaderboard.peers import DICE_SPARSITY, OnFeatures

SHARED = {name: case for name, case in CASES.items() if case.peer}
BATCH = 250


def fit_and_score(train, test):
    fitted = oodscope.fit_together([case.ours(name) for name, case in SHARED.items()], train)
    return [each.score(test) for each in fitted]


def peers_on(model):
    """The peer's detectors, each around the part of the network that it wants."""
    *body, pool, head = model.children()
    maps, encoder = nn.Sequential(*body), nn.Sequential(*body, pool, nn.Flatten())
    arguments = {
        **dict.fromkeys(("Mahalanobis", "RMD", "GMM", "KNN"), (encoder,)),
        **dict.fromkeys(("NNGuide", "fDBD", "NCI", "SHE", "PNML"), (encoder, head)),
        **dict.fromkeys(("ReAct", "VRA", "ASH", "SCALE"), (maps, nn.Sequential(pool, nn.Flatten(), head))),
        "ViM": (encoder, head.in_features // 2, head.weight, head.bias),
        "DICE": (encoder, head.weight, head.bias, DICE_SPARSITY),
        "GradNorm": (model, lambda name: name == "fc.weight"),
    }
    return [getattr(library, case.peer)(*arguments.get(case.peer, (model,))) for case in SHARED.values()]


@torch.no_grad()
def resnet(device):
    """Images of 32 px keep the run short. Larger ones would favour the single pass more."""
    torch.manual_seed(0)
    model = torchvision.models.resnet18(num_classes=10).to(device).eval()
    train, test = torch.rand(3000, 3, 32, 32).split([2000, 1000])
    logits = oodscope.extract(model, train).logits
    model.fc.bias += 5 - logits.mean(dim=0).to(device)  # so that every class is predicted, with a positive logit
    labels = (logits - logits.mean(dim=0)).argmax(dim=1)

    def ours():
        return fit_and_score(oodscope.extract(model, (train, labels)).to(device), oodscope.extract(model, test))

    def theirs():
        for each in peers_on(model):
            each.to(device)
            if each.requires_fit:
                each.fit(DataLoader(TensorDataset(train, labels), BATCH))
            for batch in test.split(BATCH):
                each(batch.to(device))

    seconds = median_seconds({"oodscope": ours, "pytorch-ood": theirs})
    report(f"{len(SHARED)} detectors, ResNet-18, 2,000 training and 1,000 test images", seconds)


@torch.no_grad()
def cached(device):
    for classes in (10, 100):
        train, test = clusters(50_000, classes, 512, device), clusters(2000, classes, 512, device, seed=1)

        def theirs(train=train, test=test):
            makers = OnFeatures(library, train, train[:10_000]).makers()
            for scorer in (makers[case.peer]() for case in SHARED.values()):
                for batch in test.split(BATCH):
                    scorer(batch)

        seconds = median_seconds({"oodscope": partial(fit_and_score, train, test), "pytorch-ood": theirs})
        report(f"{len(SHARED)} detectors, 50,000 × 512 cached features of {classes} classes, 2,000 queries", seconds)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    run_cases(__doc__, [resnet, cached])
