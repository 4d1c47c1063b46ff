"""The exported guard in ONNX Runtime: its speed beside pytorch-ood, and its parity with `check` on real models.

python benchmarks/export.py [--device cuda] [speed]
python benchmarks/export.py --data DIR --python PYTHON_WITHOUT_TORCH [resnet vit sentences sentiment]
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torchvision
from timing import median_seconds, report

import oodscope
from oodscope.guard.findings import VERDICTS

IMAGENET = oodscope.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
SERVER = """
import importlib.util, numpy as np, onnxruntime
session = onnxruntime.InferenceSession("guard.onnx")
inputs, names = dict(np.load("inputs.npz")), [output.name for output in session.get_outputs()]
edges = [0, 1, *range(8, len(next(iter(inputs.values()))), 50), None]
parts = [session.run(None, {name: x[a:b] for name, x in inputs.items()}) for a, b in zip(edges, edges[1:])]
np.savez("outputs.npz", **dict(zip(names, map(np.concatenate, zip(*parts)))))
print("with" if importlib.util.find_spec("torch") else "without", "torch", end="")
"""


def speed(arguments, folder):
    """The weights and rows are random: their number, not their content, sets the time. Both run on one device."""
    from pytorch_ood.detector import Mahalanobis

    device, options = arguments.device, onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or it would slow the next contender
    provider = "CPUExecutionProvider" if device == "cpu" else "CUDAExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        sys.exit(f"This onnxruntime has no {provider}.")
    image = torch.rand(1, 3, 224, 224)
    for classes in (1000, 10):
        model, labels = torchvision.models.resnet18(num_classes=classes).to(device).eval(), torch.arange(2100) % classes
        train = [(torch.rand(2096, 3, 8, 8), labels[4:]), (torch.rand(4, 3, 224, 224), labels[:4])]
        guard = oodscope.fit(model, train, [torch.rand(200, 3, 8, 8), torch.rand(4, 3, 224, 224)], batch_size=256)
        guard.export_onnx(folder / "guard.onnx", image)
        session = onnxruntime.InferenceSession(folder / "guard.onnx", options, [provider])
        encoder = torch.nn.Sequential(*list(model.children())[:-1], torch.nn.Flatten())
        peer = Mahalanobis(encoder).fit_features(torch.rand(2100, 512, device=device), labels)
        contenders = {
            "oodscope": partial(session.run, None, {"inputs": image.numpy()}),
            "pytorch-ood": partial(peer, image.to(device)),
            "check": partial(guard.check, image.to(device)),
            "forward pass": torch.inference_mode()(partial(model, image.to(device))),
        }
        report(f"ONNX Runtime, ResNet-18, 1 image, {classes} classes", median_seconds(contenders, 30))


def compare(title, guard, examples, queries, inputs, arguments, folder):
    guard.export_onnx(folder / "guard.onnx", examples)
    np.savez(folder / "inputs.npz", **inputs)
    where = subprocess.check_output([arguments.python, "-c", SERVER], cwd=folder, text=True)
    outputs, found = np.load(folder / "outputs.npz"), guard.check(queries)
    print(
        f"{title}, {where}: of {len(found)} inputs {(outputs['prediction'] != found.prediction).sum()} predictions and "
        f"{(np.array(VERDICTS)[outputs['verdict']] != found.verdict).sum()} verdicts differ; scores by at most "
        f"{np.abs(outputs['score'] - found.score).max():.1e}; {found.counts()}",
        flush=True,
    )


def pictures(title, model, side, arguments, folder):
    """CIFAR-10, enlarged, against CIFAR-100."""
    known, novel = (np.load(arguments.data / f"{name}-test.npz") for name in ("cifar10", "cifar100"))
    images = torch.from_numpy(np.concatenate([known["images"][:500], novel["images"][:100]])).movedim(3, 1) / 255

    def preprocess(batch):
        return IMAGENET(torch.nn.functional.interpolate(batch, side, mode="bilinear"))

    rows, queries = (images[:400], known["labels"][:400]), images[400:]
    guard = oodscope.fit(model.to(arguments.device), unseen=rows, preprocess=preprocess, new_head=True)
    compare(title, guard, images[:8], queries, {"inputs": queries}, arguments, folder)


def resnet(arguments, folder):
    import timm

    pictures("ResNet-18", timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True), 64, arguments, folder)


def vit(arguments, folder):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("facebook/dinov2-small")
    pictures("DINOv2-small", model, 42, arguments, folder)


def texts(name, known, novel, arguments, folder):
    from transformers import AutoTokenizer

    def read(file, count):
        with (arguments.data / file).open(encoding="utf-8", newline="") as lines:
            rows = [(row["text"][:100], row["label"]) for row in csv.DictReader(lines)]
        return [rows[index] for index in np.random.default_rng(0).permutation(len(rows))[:count]]

    rows = read(known, 500)
    guard = oodscope.fit(name, unseen=rows[:400], device=arguments.device)
    queries = [text for text, _ in rows[400:] + read(novel, 100)]
    encoded = AutoTokenizer.from_pretrained(name)(queries, padding=True, return_tensors="np")
    inputs = {key: encoded[key] for key in ("input_ids", "attention_mask")}
    compare(name, guard, rows[:8], queries, inputs, arguments, folder)


CASES = {
    "speed": speed,
    "resnet": resnet,
    "vit": vit,
    "sentences": partial(texts, "sentence-transformers/all-MiniLM-L6-v2", "sst2-val.csv", "clinc150-test.csv"),
    "sentiment": partial(
        texts, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sst2-val.csv", "clinc150-test.csv"
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["speed"], help=f"any of: {' '.join(CASES)}")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--data", type=Path, help="the folder of the data sets")
    parser.add_argument("--python", default=sys.executable, help="one that has just onnxruntime and numpy")
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, onnxruntime {onnxruntime.__version__}, {torch.get_num_threads()} threads")
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            CASES[name](arguments, Path(folder))
