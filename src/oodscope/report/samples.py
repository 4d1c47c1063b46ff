"""A picture of generated inputs beside real ones."""

import math
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from oodscope import storage
from oodscope.arrays import Array
from oodscope.report.plots import COLOURS, STYLE

TITLES = ("Training data", "Generated")
SIDE = 8  # images along each side of a grid
SMALLEST_IMAGE = 5


def draw_samples(path: storage.PathLike, real: Array, generated: Array) -> None:
    """Images as two grids, and other inputs as points, in the format that the file's ending names."""
    with matplotlib.rc_context(STYLE), storage.replacing(path) as draft:  # type: ignore[arg-type]
        figure = Figure(figsize=(8, 4.3), layout="constrained")
        are_images = real.ndim in (3, 4) and min(real.shape[-2:]) >= SMALLEST_IMAGE
        (_grids if are_images else _points)(figure, real.astype(np.float64), generated.astype(np.float64))
        figure.savefig(draft, format=Path(path).suffix[1:].lower(), dpi=150, metadata={"Date": None})


def _grids(figure: Figure, real: Array, generated: Array) -> None:
    """Both over the range of the real images, which may be normalised. All but three channels make grey."""
    low, span = real.min(), np.ptp(real) or 1
    for axes, title, images in zip(figure.subplots(1, 2), TITLES, (real, generated), strict=True):
        height, width = images.shape[-2:]
        shown = (images[: SIDE**2].reshape(min(len(images), SIDE**2), -1, height, width) - low) / span
        tiles = np.ones((SIDE**2, 3, height + 1, width + 1))
        tiles[: len(shown), :, :-1, :-1] = shown if shown.shape[1] == 3 else shown.mean(axis=1, keepdims=True)
        grid = tiles.reshape(SIDE, SIDE, *tiles.shape[1:]).transpose(0, 3, 1, 4, 2)
        axes.imshow(grid.reshape(SIDE * (height + 1), -1, 3).clip(0, 1))
        axes.set_title(title)
        axes.set_axis_off()


def _points(figure: Figure, real: Array, generated: Array) -> None:
    """On the first two principal components of the standardised real rows."""
    real, generated = (rows.reshape(len(rows), math.prod(rows.shape[1:])) for rows in (real, generated))
    centre, spread = real.mean(axis=0), np.where(real.std(axis=0) > 0, real.std(axis=0), 1)
    components = np.linalg.svd((real - centre) / spread, full_matrices=False).Vh[:2]
    axes = figure.subplots()
    for title, colour, rows in zip(TITLES, COLOURS, (real, generated), strict=False):
        x, *y = components @ ((rows - centre) / spread).T
        axes.scatter(x, y[0] if y else np.zeros_like(x), s=8, linewidths=0, alpha=0.7, color=colour, label=title)
    axes.set(xlabel="First principal component", ylabel="Second principal component")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
