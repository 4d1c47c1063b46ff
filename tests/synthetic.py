"""Synthetic features, and comparisons that several test files use."""

import numpy as np
import torch

from oodscope import Features


def clusters(rows, classes=4, width=16, seed=0, novel=False):
    """Class clusters with a head that classifies them. Novel rows lie between and beside the classes."""
    world, random = np.random.default_rng(99), np.random.default_rng(seed)
    means = np.linalg.qr(world.normal(size=(width, classes)))[0].T * 7
    mixing = np.eye(width) + world.normal(size=(width, width)) / (2 * width**0.5)
    labels = np.arange(rows) % classes
    noise = random.normal(size=(rows, width)) @ mixing
    embedding = 2.5 * (noise - noise @ means.T @ means / 49) if novel else means[labels] + noise
    style = random.normal(size=(rows, 6)) + 5 * novel
    head = torch.tensor(means / 7).float(), torch.tensor(world.normal(size=classes) / 10).float()
    return Features(embedding.astype(np.float32), labels=labels, head=head, layers={"low": style.astype(np.float32)})


def activations(rows, classes=4, width=16, seed=0, novel=False):
    """As after a ReLU: each class lights up its own units, unequally. Novel rows are weaker, and light up any."""
    world, random = np.random.default_rng(99), np.random.default_rng(seed)
    means = (np.arange(width) % classes == np.arange(classes)[:, None]) * world.uniform(2, 6, size=width)
    labels = np.arange(rows) % classes
    noise = random.normal(size=(rows, width))
    embedding = np.maximum(0.3 + noise if novel else 1 + means[labels] + noise / 3, 0)
    head = torch.tensor(means / width - 0.05).float(), torch.tensor(world.normal(size=classes) / 10).float()
    style = (random.normal(size=(rows, 6)) + 5 * novel).astype(np.float32)
    return Features(embedding.astype(np.float32), labels=labels, head=head, layers={"low": style})


def assert_same_findings(found, expected):
    for column in ("prediction", "label", "verdict"):
        np.testing.assert_array_equal(getattr(found, column), getattr(expected, column))
    for column in ("score", "confidence", "p_value", "shift_p_value"):
        np.testing.assert_allclose(getattr(found, column), getattr(expected, column), rtol=1e-3, atol=1e-3)


TOPICS = {
    "billing": ("I was charged twice for", "please refund my payment for", "the invoice is wrong for"),
    "delivery": ("the courier never brought", "where is the parcel with", "track the shipment of"),
    "weather": ("will it rain tomorrow in", "how cold is it tonight in", "what is the forecast for"),
    "music": ("play some jazz in", "turn the song up in", "shuffle my playlist in"),
}
GOODS = ("lamp", "blue sofa", "phone", "new kettle", "desk", "bike", "coat", "radio", "old clock", "tent", "rug", "pen")


def tickets(*topics):
    """Short support texts, with their topics."""
    return [
        (f"{start} {owner} {thing}", topic)
        for thing in GOODS
        for topic in topics
        for start in TOPICS[topic]
        for owner in ("my", "the")
    ]


def sound(kind, seed, rate=16_000):
    """Under a second of a hum, a chirp or a hiss."""
    random = np.random.default_rng(seed)
    time = np.arange(int(rate * random.uniform(0.4, 0.9))) / rate
    pitch = {"hum": random.uniform(150, 250), "chirp": random.uniform(800, 1200) * (1 + time), "hiss": 0}[kind]
    return 0.3 * np.sin(2 * np.pi * pitch * time) + random.normal(size=len(time)) * (0.2 if kind == "hiss" else 0.003)
