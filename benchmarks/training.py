"""Training against a bare PyTorch loop, and mixture fitting against scikit-learn. Run: python benchmarks/training.py"""

import argparse
import copy

import numpy as np
import torch
from sklearn.mixture import GaussianMixture
from timing import median_seconds, report

import oodscope
from oodscope.models.networks import lenet5, mlp, resnet18
from oodscope.stats.mixture import fit_mixture

BATCH = 128


def epoch(name, model, shape, rows, device):
    """One whole call of `train`, with its checks and set-up, against the same network and optimiser."""
    inputs, labels = torch.rand(rows, *shape, device=device), torch.randint(10, (rows,), device=device)
    model.to(device)

    def bare():
        own = copy.deepcopy(model)
        optimiser = torch.optim.SGD(own.parameters(), 0.01, momentum=0.9, weight_decay=5e-4, nesterov=True)
        for batch in torch.randperm(rows, device=device).split(BATCH):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(own(inputs[batch]), labels[batch]).backward()
            optimiser.step()

    def ours():
        oodscope.train(copy.deepcopy(model), (inputs, labels), epochs=1, optimiser="sgd", rate=0.01, batch_size=BATCH)

    report(f"One epoch, {name}, {rows:,} rows", median_seconds({"oodscope": ours, "bare loop": bare}, 3))


def mixture(count, apart, covariance):
    """Ten clusters in 50 dimensions, whose means are about `apart` deviations from their centre."""
    random = np.random.default_rng(0)
    means = random.normal(size=(10, 50)) * apart / 50**0.5
    rows = (random.normal(size=(count, 50)) + means[random.integers(10, size=count)]) @ random.normal(size=(50, 50))
    rows -= rows.mean(axis=0)
    tensor, fitted = torch.from_numpy(rows), {}

    def ours():
        fitted["ours"] = fit_mixture(tensor, 10, tensor.square().mean(dim=0), covariance == "tied")

    def theirs():
        fitted["theirs"] = GaussianMixture(10, covariance_type=covariance, random_state=0).fit(rows)

    seconds = median_seconds({"oodscope": ours, "scikit-learn": theirs}, 2, pause=0.2)
    likelihoods = f"{fitted['ours'].log_density(tensor).mean():.3f} against {fitted['theirs'].score(rows):.3f}"
    report(f"Mixture, {count:,} × 50, {apart} apart, {covariance}, mean log-likelihood {likelihoods}", seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    epoch("3×256 perceptron", mlp(), (1, 28, 28), 60_000, device)
    epoch("3×256 perceptron", mlp(), (1, 28, 28), 2_000, device)
    epoch("LeNet-5", lenet5(), (3, 28, 28), 20_000, device)
    epoch("ResNet-18 of width 16", resnet18(width=16), (3, 32, 32), 1_280, device)
    for case in ((50_000, 6, "tied"), (50_000, 3, "tied"), (5_000, 6, "tied"), (50_000, 6, "full")):
        mixture(*case)
