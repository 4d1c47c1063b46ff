"""oodscope beside its peers, through the public interface.

python benchmarks/speed.py [--device cuda] [NAME ...]
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import faiss
import numpy as np
import torch
import torchvision
from pytorch_ood import detector as peer
from sklearn import metrics
from timing import median_seconds, report

import oodscope
from oodscope import Features
from oodscope.models.networks import resnet18

PAUSE = 0.1


def embeddings(rows, classes, width, device, seed=0):
    """Non-negative class clusters, like the pooled features of a CNN."""
    means = torch.randn(classes, width, generator=torch.Generator().manual_seed(classes)) / 2
    labels = torch.arange(rows) % classes
    noise = torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))
    return noise.add_(means[labels]).relu_().to(device), labels.to(device)


def product_seconds(multiplications, device):
    """How long that many multiplications take at the rate of this machine's best large float32 product."""
    square = torch.randn(4096, 4096, device=device)
    contenders = {"torch": lambda: square @ square}
    if device == "cpu":
        contenders["numpy"] = lambda: square.numpy() @ square.numpy()
    return multiplications * min(median_seconds(contenders, 2, PAUSE).values()) / 4096**3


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


def other_detectors(device):
    z, y = embeddings(50_000, 100, 512, device)
    head = torch.nn.Linear(512, 100, device=device).requires_grad_(False)
    q, logits = z[:5000], torch.randn(50_000, 1000, device=device) * 3
    for name, theirs in (
        ("relative-mahalanobis", peer.RMD(None)),
        ("vim", peer.ViM(None, 256, head.weight, head.bias)),
    ):
        fit = fit_with(name, embedding=z, labels=y, head=head)
        contenders = {"oodscope": fit, "pytorch-ood": partial(theirs.fit_features, z, y)}
        report(f"{name} fit, 50,000 × 512", median_seconds(contenders, 3, PAUSE))
        score = score_with(fit(), embedding=q, head=head)
        contenders = {"oodscope": score, "pytorch-ood": partial(theirs.predict_features, q)}
        report(f"{name}, 5000 queries", median_seconds(contenders, 5))
    by_logits = {
        "msp": peer.MaxSoftmax,
        "max-logit": peer.MaxLogit,
        "entropy": peer.Entropy,
        "energy": peer.EnergyBased,
    }
    for name, theirs in by_logits.items():
        score = score_with(oodscope.detector(name), logits=logits)
        contenders = {"oodscope": score, "pytorch-ood": partial(theirs(None).predict_logits, logits)}
        report(f"{name}, 50,000 × 1000 logits", median_seconds(contenders, 5))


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


def layer_ensemble(device):
    """Both run the network, which is most of the work. Our fit also tunes the layers' weights and calibrates."""
    torch.manual_seed(0)
    model, images = resnet18(width=16).to(device).eval(), torch.rand(3200, 3, 32, 32)
    train, holdout, queries = (images[:2500], torch.arange(2500) % 10), images[2500:2600], images[2700:].to(device)
    theirs = peer.MultiMahalanobis(list(model.children())[:5]).to(device)
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*train), 128)
    ours = partial(oodscope.fit, model, train, holdout, "mahalanobis-ensemble", outliers=images[2600:2700] ** 2)
    seconds = median_seconds({"oodscope": ours, "pytorch-ood": partial(theirs.fit, batches)}, 2)
    report("Layer ensemble, ResNet-18 of width 16, fit on 2,500 images", seconds)
    guard = ours()
    for rows, rounds in ((1, 100), (500, 3)):
        contenders = {"oodscope": guard.check, "pytorch-ood": theirs, "forward pass": model}
        contenders = {name: torch.no_grad()(partial(each, queries[:rows])) for name, each in contenders.items()}
        report(f"The same, scoring {rows}", median_seconds(contenders, rounds))


def memory(device):
    script = Path(__file__).with_name("memory.py")
    for name in ("auto", "knn"):
        short, long = (float(subprocess.check_output([sys.executable, script, n, name])) for n in ("60000", "600000"))
        print(
            f"Peak memory of fit, {name}: 60,000 rows {short:.0f} MB; 600,000 rows {long:.0f} MB ({long / short:.3f}×)"
        )


def command_line(device):
    def command(*words):
        return partial(subprocess.run, [sys.executable, *map(str, words)], check=True, capture_output=True)

    report("oodscope --help", median_seconds({"oodscope": command("-m", "oodscope", "--help")}, 10))
    with tempfile.TemporaryDirectory() as folder:
        guard, data = Path(folder, "guard.safetensors"), Path(folder, "data.npz")
        for rows in (1000, 100_000):
            z, y = embeddings(rows, 10, 512, "cpu")
            np.savez(data, embedding=z.numpy(), labels=y.numpy())
            contenders = {
                "fit": command("-m", "oodscope", "fit", data, "--unseen", "--out", guard),
                "check": command("-m", "oodscope", "check", guard, data),
                "importing torch": command("-c", "import torch"),
            }
            times = "; ".join(f"{name} {t:.2f} s" for name, t in median_seconds(contenders, 2).items())
            print(f"Command line, {rows:,} × 512 embeddings: {times}", flush=True)


CASES = [mahalanobis_score, mahalanobis_fit, knn, other_detectors, ranking, check, layer_ensemble, memory, command_line]

if __name__ == "__main__":
    cases = {case.__name__: case for case in CASES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {' '.join(cases)}")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, on {arguments.device}")
    for name in arguments.names or cases:
        cases[name](arguments.device)
