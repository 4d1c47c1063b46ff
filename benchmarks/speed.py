"""Large problems, metrics and whole guards beside their peers, through the public interface.

python benchmarks/speed.py [--device cuda] [NAME ...]
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

import faiss
import numpy as np
import torch
import torchvision
from detectors import clusters
from pytorch_ood import detector as peer
from sklearn import metrics
from timing import PAUSE, median_seconds, product_seconds, report, run_cases

import oodscope
from oodscope import Features
from oodscope.models.networks import resnet18


def embeddings(*sizes, **options):
    features = clusters(*sizes, **options)
    return features.embedding, features.labels


def score_with(detector, **parts):
    return lambda: detector.score(Features(**parts))


def fit_with(name, **parts):
    return lambda: oodscope.detector(name).fit(Features(**parts))


def mahalanobis_score(device):
    for classes, width, queries, rounds in ((100, 512, 1, 50), (100, 512, 5000, 5), (1000, 2048, 500, 1)):
        z, y = embeddings(50_000, classes, width, device)
        q, _ = embeddings(queries, classes, width, device, seed=1)
        ours = fit_with("mahalanobis", embedding=z, labels=y)()
        theirs = peer.Mahalanobis(None).fit_features(z, y)
        contenders = {"oodscope": score_with(ours, embedding=q), "pytorch-ood": partial(theirs.predict_features, q)}
        limit = product_seconds(queries * width * (width + classes), device)
        report(f"Mahalanobis, {queries} queries, {classes} × {width}", median_seconds(contenders, rounds), limit)


def mahalanobis_fit(device):
    for classes, width in ((1000, 2048), (100, 2048), (100, 512)):
        z, y = embeddings(50_000, classes, width, device)
        contenders = {
            "oodscope": fit_with("mahalanobis", embedding=z, labels=y),
            "pytorch-ood": partial(peer.Mahalanobis(None).fit_features, z, y),
        }
        limit = product_seconds(len(z) * width**2 / 2, device)
        report(f"Mahalanobis fit, 50,000 × {width}, {classes} classes", median_seconds(contenders, 5, PAUSE), limit)


def knn(device):
    z, y = embeddings(50_000, 100, 512, device)
    ours = oodscope.detector("knn", k=50).fit(Features(embedding=z))
    theirs = peer.KNN(None, k=50).fit_features(z.cpu(), y.cpu())
    index = faiss.IndexFlatIP(512)
    index.add(torch.nn.functional.normalize(z).cpu().numpy())
    for queries, rounds in ((5000, 5), (1, 20)):
        q, _ = embeddings(queries, 100, 512, device, seed=1)
        contenders = {
            "oodscope": score_with(ours, embedding=q),
            "pytorch-ood": partial(theirs.predict_features, q),
            "faiss flat": partial(index.search, torch.nn.functional.normalize(q).cpu().numpy(), 50),
        }
        limit = product_seconds(queries * z.numel(), device)
        report(f"kNN, {queries} queries, 50,000 × 512, k = 50", median_seconds(contenders, rounds, PAUSE), limit)


def ranking(device):
    for rows, rounds in ((2_000_000, 3), (2000, 50)):
        is_ood = np.arange(rows) >= rows // 2
        scores = np.random.default_rng(0).normal(size=rows) + is_ood

        def with_scikit_learn(is_ood=is_ood, scores=scores):
            metrics.roc_auc_score(is_ood, scores)
            metrics.average_precision_score(is_ood, scores)
            metrics.average_precision_score(~is_ood, -scores)
            metrics.roc_curve(is_ood, scores)

        ours = partial(oodscope.evaluate_scores, scores[~is_ood], scores[is_ood])
        seconds = median_seconds({"oodscope": ours, "scikit-learn": with_scikit_learn}, rounds)
        report(f"AUROC, both AUPRs and FPR95, {rows:,} scores", seconds)


def check(device):
    """The guard's bank is filled with cheap small images; its size, not its content, sets the time."""
    torch.manual_seed(0)
    model = torchvision.models.resnet18().to(device).eval()

    def batches(rows, side):
        return (torch.rand(50, 3, side, side) for _ in range(rows // 50))

    def labelled(inputs):
        return ((batch, torch.randint(1000, (len(batch),))) for batch in inputs)

    guard = oodscope.fit(model, labelled([*batches(5000, 32), *batches(50, 224)]), batches(50, 224))
    for rows, rounds in ((1, 500), (64, 5 if device == "cpu" else 100)):
        inputs = torch.rand(rows, 3, 224, 224, device=device)
        forward = torch.inference_mode()(partial(model, inputs))
        seconds = median_seconds({"oodscope": partial(guard.check, inputs), "forward pass": forward}, rounds)
        report(f"check, ResNet-18, batch {rows} ({seconds['oodscope'] / seconds['forward pass']:.3f} passes)", seconds)


def auto_fit(device):
    """With the rehearsal, against one pass over the same rows at the faster of two batch sizes."""
    torch.manual_seed(0)
    model = torchvision.models.resnet18(num_classes=10).to(device).eval()
    for rows, side in ((400, 224), (10_000, 32)):
        images, cut = torch.rand(rows, 3, side, side), rows * 3 // 4

        @torch.inference_mode()
        def forward(batch_rows, images=images):
            return torch.cat([model(batch.to(device)) for batch in images.split(batch_rows)])

        fit = partial(oodscope.fit, model, (images[:cut], torch.arange(cut) % 10), images[cut:])
        passes = {f"pass at batch {n}": partial(forward, n) for n in ((8, 32) if side > 64 else (64, 256))}
        seconds = median_seconds({"oodscope": fit, **passes})
        ratio = seconds["oodscope"] / min(seconds[name] for name in passes)
        report(f"fit, ResNet-18, {rows:,} images of {side} px ({ratio:.2f} passes)", seconds)


def guards(device):
    """The detectors that read inner layers or run the network again. Our fit also tunes and calibrates."""
    torch.manual_seed(0)
    model, images = resnet18(width=16).to(device).eval(), torch.rand(1264, 3, 32, 32)
    train, holdout, queries = (images[:1000], torch.arange(1000) % 10), images[1000:1100], images[1200:].to(device)
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*train), 128)
    peers = {
        "mahalanobis-ensemble": peer.MultiMahalanobis(list(model.children())[:5]),
        "odin": peer.ODIN(model),
        **dict.fromkeys(("mahalanobis-full", "lid", "style", "sem", "abnormality")),
    }
    for name, theirs in peers.items():
        tuned = oodscope.detector(name).negatives == "required"
        fit = partial(oodscope.fit, model, train, holdout, name, outliers=images[1100:1200] ** 2 if tuned else None)
        made, peer_side = [], {"pytorch-ood": theirs.to(device)} if theirs else {}
        fits = {side: partial(each.fit, batches) for side, each in peer_side.items() if each.requires_fit}
        report(f"{name}, fit on 1,000 images", median_seconds({"oodscope": lambda: made.append(fit()), **fits}))  # noqa: B023
        for rows in (1, 64):
            contenders = {"oodscope": made[0].check, **peer_side, "forward pass": model}
            contenders = {side: torch.no_grad()(partial(each, queries[:rows])) for side, each in contenders.items()}
            report(f"{name}, batch {rows}", median_seconds(contenders))


def memory(device):
    script = [sys.executable, Path(__file__).with_name("memory.py")]
    sizes = ["--width", "512", "--classes", "100", "--holdout", "5000", "--parts", "inputs"]
    for name in ("auto", "knn"):
        short, long = (float(subprocess.check_output([*script, rows, name, *sizes])) for rows in ("60000", "600000"))
        print(
            f"Peak memory of fit, {name}: 60,000 rows {short:.0f} MB; 600,000 rows {long:.0f} MB ({long / short:.3f}×)"
        )


if __name__ == "__main__":
    run_cases(__doc__, [mahalanobis_score, mahalanobis_fit, knn, ranking, check, auto_fit, guards, memory])
