"""The audit against cleanlab, and robust fitting against scikit-learn's MinCovDet. Times are CPU seconds.

    OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 python benchmarks/label_noise.py audit DATA_FOLDER
    OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 python benchmarks/label_noise.py robust
    OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 python benchmarks/label_noise.py classes

The audit's constants were chosen on other data: MNIST, CIFAR-10, Tiny ImageNet, SST-2, CLINC150's validation queries,
and scikit-learn's breast cancer, wine and digits. The first run also encodes the texts and photographs.
"""

import resource
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from cleanlab.rank import get_label_quality_scores
from sklearn.covariance import MinCovDet
from sklearn.datasets import load_diabetes, load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import scale

import oodscope
from oodscope.label_noise.planting import flip_noise, semantic_noise, uniform_noise
from oodscope.stats.robust import discriminant, gaussians_of, robust_gaussians
from oodscope.studies.cache import Cache


def timed(work, *arguments):
    start = time.process_time()
    return work(*arguments), time.process_time() - start


def blobs(classes, each, width, apart):
    random = torch.Generator().manual_seed(0)
    means, labels = apart * torch.randn(classes, width, generator=random), torch.arange(classes * each) % classes
    rows = torch.randn(len(labels), width, generator=random)
    for block in rows.split(classes):
        block += means
    return rows, labels, means


def encoded(path):
    with Cache().slot("features", "label noise benchmark", path) as cached:
        if not cached.exists() and path.suffix == ".csv":
            table = pd.read_csv(path)
            oodscope.extract(None, (table.text.tolist(), table.label)).save(cached)
        elif not cached.exists():
            model = timm.create_model("resnet18.a1_in1k", pretrained=True)
            oodscope.extract(model, path, image_size=64, preprocess=oodscope.Normalize(0.45, 0.225)).save(cached)
        features = oodscope.Features.load(cached)
    return features.embedding, features.labels.unique(return_inverse=True)[1]


def feature_sets(folder):
    def pixels(name):
        arrays = np.load(folder / name)
        return torch.tensor(arrays["images"]).flatten(1) / 255, torch.tensor(arrays["labels"])

    yield "Fashion-MNIST, pixels", *pixels("fashionmnist-test.npz")
    rows, labels = pixels("usps-test.npz")
    kept = torch.rand(len(labels), generator=torch.Generator().manual_seed(0)) < 0.8**labels
    yield "USPS, pixels, long-tailed", rows[kept], labels[kept]
    yield "CIFAR-100, ResNet-18", *encoded(folder / "cifar100-test.npz")
    yield "CLINC150 test, MiniLM", *encoded(folder / "clinc150-test.csv")
    yield "Customer reviews, MiniLM", *encoded(folder / "customerreview-test.csv")
    rows, progress = load_diabetes(return_X_y=True)
    yield "Diabetes table, thirds", torch.tensor(scale(rows)), torch.tensor(pd.qcut(progress, 3, labels=False))
    yield "Iris table", *map(torch.tensor, load_iris(return_X_y=True))
    yield "Gaussian classes", *blobs(10, 2000, 128, 0.25)[:2]


def noisy_versions(rows, truth):
    """Semantic noise comes from a weak classifier, which sees eight random mixtures of the columns."""
    yield uniform_noise(truth, 0.1)
    yield uniform_noise(truth, 0.4)
    flipped = flip_noise(truth, 0.3)
    yield flipped if truth.max() > 1 else flipped.where(truth == 1, truth)  # both ways would be uniform noise
    few = rows.float() @ torch.randn(rows.shape[1], 8, generator=torch.Generator().manual_seed(0))
    yield semantic_noise(truth, 0.1, discriminant(gaussians_of(few, truth)).logits(few))


def cleanlab(rows, labels, strength=1.0):
    chances = cross_val_predict(LogisticRegression(C=strength), rows, labels, cv=5, method="predict_proba")
    return -get_label_quality_scores(labels, chances)


def audit(folder):
    contenders = {
        "audit": lambda rows, labels: oodscope.audit(None, (rows, labels)).suspicion,
        "cleanlab": cleanlab,
        "cleanlab, standardised and C=0.01": lambda rows, labels: cleanlab(scale(rows), labels, 0.01),
    }
    for work in contenders.values():  # imports
        work(*load_iris(return_X_y=True))
    print("Average precision (%) at uniform 10%, uniform 40%, flip 30% and semantic 10% noise; mean time")
    for name, rows, truth in feature_sets(Path(folder)):
        print(f"{name}, {len(rows):,} × {rows.shape[1]}, {truth.max() + 1} classes")
        for contender, work in contenders.items():
            runs = [
                (labels != truth, *timed(work, rows.numpy(), labels.numpy())) for labels in noisy_versions(rows, truth)
            ]
            precisions = " ".join(f"{100 * average_precision_score(wrong, found):5.1f}" for wrong, found, _ in runs)
            print(f"  {contender:34} {precisions} {np.mean([run[2] for run in runs]):6.3f} s", flush=True)


def robust(classes=3):
    rows, truth, means = blobs(classes, 2000, 128, 1.0)
    robust_gaussians(rows[:99], truth[:99])  # imports
    print(f"{classes} classes of 2,000 × 128: mean distance of the fitted means from the true ones")
    for name, labels in (("uniform 20%", uniform_noise(truth, 0.2)), ("flip 40%", flip_noise(truth, 0.4))):
        ours, our_time = timed(robust_gaussians, rows, labels)
        fits = [timed(MinCovDet(random_state=0).fit, rows[labels == each].numpy()) for each in range(classes)]
        their_time = sum(seconds for _, seconds in fits)
        estimates = {
            "oodscope": ours.gaussians.means,
            "MinCovDet": torch.tensor(np.stack([fit.location_ for fit, _ in fits])),
            "plain": gaussians_of(rows, labels).means,
            "right rows only": gaussians_of(rows, labels, labels == truth).means,
        }
        errors = ", ".join(f"{who} {(found - means).norm(dim=1).mean():.3f}" for who, found in estimates.items())
        print(f"  {name}: {errors}; {our_time:.3f} s against {their_time:.1f} s ({their_time / our_time:.0f}×)")


def classes():
    rows, truth, _ = blobs(1000, 50, 512, 0.5)
    labels = uniform_noise(truth, 0.3)
    oodscope.audit(None, blobs(3, 99, 8, 1.0)[:2]).classifier.predict(torch.zeros(1, 8))  # imports
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def cost(seconds):
        return f"{seconds:.1f} s, {(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024:.0f} MiB more"

    print(f"1,000 classes of 50 × 512, {rows.nbytes / 2**20:.0f} MiB, 30% of the labels wrong")
    fit, seconds = timed(robust_gaussians, rows, labels)
    print(f"  robust fit: {cost(seconds)}; {(labels != truth)[fit.kept].double().mean():.2%} of kept labels are wrong")
    found, seconds = timed(oodscope.audit, None, (rows, labels))
    print(
        f"  audit: {cost(seconds)}; average precision {average_precision_score(labels != truth, found.suspicion):.1%}"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # of logistic regressions that stop early
    {"audit": audit, "robust": robust, "classes": classes}[sys.argv[1]](*sys.argv[2:])
