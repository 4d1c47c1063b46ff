"""The reference networks. Each is built for a shape of input and a number of classes."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from oodscope import options
from oodscope.errors import OodscopeError

LENET_SIDE = 28


def lenet5(shape: tuple[int, ...] = (3, LENET_SIDE, LENET_SIDE), classes: int = 10) -> nn.Module:
    """LeNet-5, as the full-spectrum benchmark uses it (Yang et al., arXiv:2204.05306)."""
    if shape[1:] != (LENET_SIDE, LENET_SIDE):
        raise OodscopeError(f"`lenet5` takes C×28×28 images, not the shape {shape}. Resize them, or use `resnet18`.")
    return _convolutional(
        block1=nn.Sequential(nn.Conv2d(shape[0], 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        block2=nn.Sequential(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        block3=nn.Sequential(nn.Conv2d(16, 120, 5), nn.ReLU(), nn.Flatten()),
        hidden=nn.Sequential(nn.Linear(120, 84), nn.ReLU()),
        head=nn.Linear(84, classes),
    )


def mlp(shape: tuple[int, ...] = (1, 28, 28), classes: int = 10, *, width: int = 256, depth: int = 3) -> nn.Module:
    """The softmax baseline's GELU perceptron (Hendrycks & Gimpel, arXiv:1610.02136), for inputs of any shape."""
    width, depth = options.whole_number(width, "width", 1, 2**14), options.whole_number(depth, "depth", 1, 100)
    inputs = [math.prod(shape), *[width] * (depth - 1)]
    hidden = {f"hidden{n}": nn.Sequential(nn.Linear(size, width), nn.GELU()) for n, size in enumerate(inputs, 1)}
    return nn.Sequential(OrderedDict(flatten=nn.Flatten(), **hidden, head=nn.Linear(width, classes)))


def resnet18(
    shape: tuple[int, ...] = (3, 32, 32), classes: int = 10, *, width: int = 64, downsample: int | None = None
) -> nn.Module:
    """ResNet-18 (He et al., arXiv:1512.03385), with `width` channels in its first stage.

    The stem shrinks the image by `downsample`: 1 is CIFAR's 3×3 stem, 2 pools after that, and 4 is ImageNet's
    7×7 stem, the default above 64 pixels.
    """
    if len(shape) != 3 or (shape[2] in (1, 3) and shape[0] > 4):
        raise OodscopeError(
            f"`resnet18` takes C×H×W images, not the shape {shape}. Put the channels first; for rows, use `mlp`."
        )
    width = options.whole_number(width, "width", 1, 1024)
    downsample = (1 if max(shape[1:]) <= 64 else 4) if downsample is None else downsample
    stems: dict[int, list[nn.Module]] = {
        1: [nn.Conv2d(shape[0], width, 3, padding=1, bias=False)],
        2: [nn.Conv2d(shape[0], width, 3, padding=1, bias=False), nn.MaxPool2d(2)],
        4: [nn.Conv2d(shape[0], width, 7, 2, padding=3, bias=False), nn.MaxPool2d(3, 2, padding=1)],
    }
    stem = stems[options.choice(downsample, "downsample", stems)]
    widths = [width, width, 2 * width, 4 * width, 8 * width]
    stages = {
        f"stage{n}": nn.Sequential(_Residual(widths[n - 1], widths[n]), _Residual(widths[n], widths[n]))
        for n in range(1, 5)
    }
    model = _convolutional(
        stem=nn.Sequential(*stem, nn.BatchNorm2d(width), nn.ReLU(inplace=True)),
        **stages,
        pool=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        head=nn.Linear(8 * width, classes),
    )
    # On a CPU, torch 2.14 corrupts memory in the gradient of a thin, strided 1×1 convolution with channels last.
    return model if width >= 16 else model.to(memory_format=torch.contiguous_format)


def convnet(shape: tuple[int, ...] = (3, 32, 32), classes: int = 10, *, width: int = 24) -> nn.Module:
    """A small, quick network that first standardises each image, so that brightness and contrast do not reach it."""
    if len(shape) != 3 or min(shape[1:]) < 8:
        raise OodscopeError(
            f"`convnet` takes C×H×W images of at least 8×8, not the shape {shape}. For rows, use `mlp`."
        )
    width = options.whole_number(width, "width", 1, 1024)
    sides, blocks = list(shape[1:]), [_block(shape[0], width, 5, pool=True)]
    while max(sides) >= 40 and min(sides) >= 16:  # a larger image is halved more often
        sides = [side // 2 for side in sides]
        blocks.append(_block(width, width, pool=True))
    blocks += [
        _block(width, 2 * width, pool=True),
        _block(2 * width, 4 * width),
        _block(4 * width, 4 * width, pool=True),
    ]
    values = 4 * width * math.prod(side // 8 for side in sides)
    return _convolutional(
        standardise=_Standardise(),
        **{f"block{n}": block for n, block in enumerate(blocks, 1)},
        hidden=nn.Sequential(
            nn.Flatten(), nn.Linear(values, 8 * width, bias=False), nn.BatchNorm1d(8 * width), nn.ReLU()
        ),
        head=nn.Linear(8 * width, classes),
    )


def demo_network(classes: int = 6) -> nn.Module:
    """A small network for the demo's 8×8 grey digits."""
    return _convolutional(
        block1=nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
        block2=nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        hidden=nn.Sequential(nn.Linear(512, 64), nn.ReLU()),
        head=nn.Linear(64, classes),
    )


NETWORKS: dict[str, Callable[..., nn.Module]] = {"convnet": convnet, "lenet5": lenet5, "mlp": mlp, "resnet18": resnet18}


@dataclass(frozen=True)
class Network:
    """A reference network that is yet to be built, since its shape depends on the data."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)

    def build(self, shape: tuple[int, ...], classes: int) -> nn.Module:
        return NETWORKS[self.name](shape, classes, **self.options)

    @property
    def image_size(self) -> int | None:
        """What image files must be resized to, if the network fixes that."""
        return LENET_SIDE if self.name == "lenet5" else None

    def __str__(self) -> str:
        return ",".join([self.name, *(f"{option}={value}" for option, value in self.options.items())])


def network(name: str, **settings: Any) -> Network:
    """`convnet`, `lenet5`, `mlp` or `resnet18`, for `oodscope.train` to build to fit the data."""
    build = options.named(NETWORKS, name, "network")
    options.require_options(build, settings, f"`{build.__name__}` network")
    return Network(build.__name__, settings)


def network_from(text: str) -> Network | None:
    """The reference network that a text such as `resnet18,width=16` names, if it names one."""
    if text.partition(",")[0].strip().lower() not in NETWORKS:
        return None
    name, settings = options.parse(text)
    return network(name, **settings)


class _Standardise(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        centred = images - images.mean(dim=(2, 3), keepdim=True)
        return centred * (centred.square().mean(dim=(1, 2, 3), keepdim=True) + 1e-3).rsqrt()


def _block(inputs: int, outputs: int, kernel: int = 3, pool: bool = False) -> nn.Module:
    """Pooling comes first, which leaves a quarter of the values to normalise."""
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, *[nn.MaxPool2d(2)] * pool, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride, last = outputs // inputs, nn.BatchNorm2d(outputs)
        nn.init.zeros_(last.weight)  # each block starts as the identity, which helps short schedules
        self.branch = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
            last,
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1:
            self.shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, maps: Tensor) -> Tensor:
        return torch.relu_(self.branch(maps) + self.shortcut(maps))


def _convolutional(**layers: nn.Module) -> nn.Module:
    """Channels last: convolution and pooling of thin maps run much faster that way."""
    model: nn.Module = nn.Sequential(OrderedDict(layers)).to(memory_format=torch.channels_last)
    return model
