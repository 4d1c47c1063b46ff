"""The reference networks."""

from collections import OrderedDict

from torch import nn


def lenet5(channels: int = 3, classes: int = 10) -> nn.Module:
    """LeNet-5 for 28×28 images, as the full-spectrum benchmark uses it (Yang et al., arXiv:2204.05306)."""
    return nn.Sequential(
        OrderedDict(
            block1=nn.Sequential(nn.Conv2d(channels, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
            block2=nn.Sequential(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
            block3=nn.Sequential(nn.Conv2d(16, 120, 5), nn.ReLU(), nn.Flatten()),
            hidden=nn.Sequential(nn.Linear(120, 84), nn.ReLU()),
            head=nn.Linear(84, classes),
        )
    )


def demo_network(classes: int = 6) -> nn.Module:
    """A small network for the demo's 8×8 grey digits."""
    return nn.Sequential(
        OrderedDict(
            block1=nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
            block2=nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
            hidden=nn.Sequential(nn.Linear(512, 64), nn.ReLU()),
            head=nn.Linear(64, classes),
        )
    )
