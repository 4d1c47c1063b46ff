"""`check` with pretrained models, beside the transformers pipeline and the bare forward pass.

python benchmarks/pretrained.py --data DIR [NAME ...]
"""

import argparse
import csv
import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images
from timing import median_seconds, report

import oodscope

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "timm/resnet18.a1_in1k"
PEAK = (
    "import atexit, oodscope.cli; atexit.register(lambda: print(open('/proc/self/status').read())); oodscope.cli.main()"
)


def texts_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return [row["text"] for row in csv.DictReader(file)]


def seconds_of(*words):
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)
    return time.perf_counter() - start


def text(data, folder):
    """Queries and review sentences of 1 to 100 words, in random order. Each command is a process of its own."""
    files = ("clinc150-test.csv", "customerreview-test.csv", "moviereview-test.csv")
    texts = random.Random(0).sample([text for file in files for text in texts_of(data / file)], 2000)
    (folder / "texts.txt").write_text("\n".join(texts), encoding="utf-8")
    guard = oodscope.fit(SENTIMENT, unseen=data / "sst2-val.csv")
    guard.save(folder / "guard")
    pipeline = transformers.pipeline("text-classification", SENTIMENT)
    for some, rounds in ((texts, 1), (texts[:1], 30)):
        contenders = {"oodscope": partial(guard.check, some), "pipeline": partial(pipeline, some)}
        report(f"{len(some)} texts, in Python", median_seconds(contenders, rounds))
    script = f"import sys, transformers; transformers.pipeline(model='{SENTIMENT}')(open(sys.argv[1]).readlines())"
    seconds = {
        "oodscope": seconds_of("-m", "oodscope", "check", folder / "guard", folder / "texts.txt"),
        "pipeline": seconds_of("-c", script, folder / "texts.txt"),
    }
    report("2000 texts, whole command", seconds)


def write_jpegs(folder, count):
    folder.mkdir()
    photos, places = load_sample_images().images, np.random.default_rng(0).integers([52, 140], size=(count, 2))
    for index, (top, left) in enumerate(places):
        Image.fromarray(photos[index % 2][top : top + 375, left : left + 500]).save(folder / f"{index}.jpg", quality=90)
    return folder


def images(data, folder):
    """The bare pass gets tensors that are decoded already, at whichever batch size suits it best."""
    jpegs = write_jpegs(folder / "jpegs", 384)
    guard, model = oodscope.fit(RESNET, unseen=jpegs), timm.create_model(f"hf-hub:{RESNET}", pretrained=True).eval()
    tensors = torch.randn(384, 3, 224, 224)

    @torch.inference_mode()
    def forward(rows):
        for batch in tensors.split(rows):
            model(batch)

    contenders = {f"forward pass at batch {rows}": partial(forward, rows) for rows in (8, 32)}
    report("384 JPEGs of 500×375, ResNet-18", median_seconds({"oodscope": partial(guard.check, jpegs)} | contenders, 2))


def memory(data, folder):
    def peak(guard, inputs):
        words = [sys.executable, "-c", PEAK, "check", guard, inputs, "--out", folder / "out.csv"]
        return int(subprocess.check_output(words, stderr=subprocess.DEVNULL).split(b"VmHWM:")[1].split()[0]) / 1024

    def write_texts(count):
        queries = texts_of(data / "clinc150-train.csv") * 2
        (folder / f"{count}.txt").write_text("\n".join(queries[:count]), encoding="utf-8")
        return folder / f"{count}.txt"

    def write_array(count):
        np.save(folder / f"{count}.npy", np.random.default_rng(0).standard_normal((count, 128), np.float32))
        return folder / f"{count}.npy"

    cases = (
        ("texts", None, write_texts, 2500),
        ("JPEGs", RESNET, lambda count: write_jpegs(folder / str(count), count), 100),
        (".npy rows", None, write_array, 100_000),
    )
    for name, model, write, count in cases:
        short, long = write(count), write(10 * count)
        oodscope.fit(model, unseen=short).save(folder / "guard")
        low, high = peak(folder / "guard", short), peak(folder / "guard", long)
        print(f"Peak memory of check: {count:,} {name} {low:.0f} MB; ten times as many {high:.0f} MB", flush=True)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (text, images, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {' '.join(cases)}")
    parser.add_argument("--data", type=Path, required=True, help="the folder with the text sets")
    arguments = parser.parse_args()
    for name in arguments.names or cases:
        with tempfile.TemporaryDirectory() as scratch:
            cases[name](arguments.data, Path(scratch))
