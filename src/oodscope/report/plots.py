"""Charts and thumbnails as data URLs, so that a page needs no other file."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from oodscope.arrays import Array
from oodscope.report.tables import CONTROL_CHARACTERS

MOST_POINTS = 500
THUMBNAIL_PIXELS = 128
COLOURS = ("#1b7f5c", "#d55e00", "#0072b2", "#cc79a7", "#b08400", "#56b4e9", "#7a4fb5", "#8c564b", "#444444", "#a6c42d")
DASHES = ("-", "--", ":")
STYLE = {
    "font.size": 10,
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "svg.hashsalt": "oodscope",
    "text.parse_math": False,  # a dollar sign in a set's name is text
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}

Curve = tuple[Array, Array]


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    url: str

    @property
    def svg(self) -> str:
        return base64.b64decode(self.url.partition(",")[2]).decode()


class Plotter:
    """Draws each named series in the same colour on every chart."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = list(names)

    def curves(
        self, series: Mapping[str, Curve], x_label: str, y_label: str, *, diagonal: bool = False, dots: bool = False
    ) -> str:
        """Curves whose coordinates are fractions, shown as percentages."""
        with self._chart(list(series), x_label, y_label) as (axes, url):
            for name, curve in series.items():
                x, y = _thinned(curve)
                axes.plot(100 * x, 100 * y, marker="o" if dots else None, markersize=4, **self._look(name))
            if diagonal:
                axes.plot([0, 100], [0, 100], color="#999999", linewidth=0.8, linestyle=":")
            axes.set_xlim(-2, 102)
        return url.getvalue()

    def scatter(self, series: Mapping[str, Array], x_label: str = "", y_label: str = "") -> str:
        """N×2 points. Axes without labels get no ticks, as the coordinates of an embedding mean nothing."""
        with self._chart(list(series), x_label, y_label) as (axes, url):
            for name, points in series.items():
                x, y = points.T
                axes.scatter(x, y, s=5, linewidths=0, alpha=0.7, color=self._look(name)["color"], rasterized=True)
            if not x_label:
                axes.set(xticks=[], yticks=[])
        return url.getvalue()

    def lines(self, series: Mapping[str, Curve], x_label: str, y_label: str) -> str:
        """Curves in their own units."""
        with self._chart(list(series), x_label, y_label) as (axes, url):
            for name, curve in series.items():
                axes.plot(
                    *_thinned(curve), marker="o" if len(curve[0]) <= 20 else None, markersize=4, **self._look(name)
                )
        return url.getvalue()

    def histograms(self, series: Mapping[str, Array], x_label: str, threshold: float | None) -> str:
        """On an axis that is linear over the first series and logarithmic far beyond it, where scores run wild."""
        first = next(iter(series.values()))
        centre = float(np.median(first))
        width = float(np.ptp(np.quantile(first, [0.05, 0.95]))) or float(np.ptp(first)) or 1.0

        def squeeze(values: Array | float) -> Array:
            return np.asarray(np.arcsinh((values - centre) / width))

        ends = squeeze(np.array([np.quantile(values, [0.002, 0.99]) for values in series.values()]))
        edges = np.linspace(ends.min() - 0.05, ends.max() + 0.05, 51)
        with self._chart(list(series), x_label, "Share of the set (%)") as (axes, url):
            for name, values in series.items():
                counts, _ = np.histogram(squeeze(values).clip(edges[0], edges[-1]), edges)
                axes.stairs(100 * counts / len(values), edges, linewidth=1.5, **self._look(name))
            if threshold is not None:
                axes.axvline(float(squeeze(threshold)), color="#222222", linewidth=1, linestyle="--")
            ticks = [float(f"{value:.2g}") for value in centre + width * np.sinh(edges[3::11])]
            ticks = [tick for tick in ticks if edges[0] <= squeeze(tick) <= edges[-1]]
            axes.set_xticks(squeeze(np.array(ticks)), [f"{tick:g}" for tick in ticks])
        return url.getvalue()

    def _look(self, name: str) -> dict[str, Any]:
        if name not in self._names:
            self._names.append(name)
        lap, place = divmod(self._names.index(name), len(COLOURS))
        return {"color": COLOURS[place], "linestyle": DASHES[lap % len(DASHES)]}

    @contextmanager
    def _chart(self, names: list[str], x_label: str, y_label: str) -> Iterator[tuple[Axes, io.StringIO]]:
        with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph .* missing from")  # fonts only size the text here
            figure = Figure(figsize=(6, 3.4 + 0.07 * len(names)), layout="constrained")
            axes, url, svg = figure.subplots(), io.StringIO(), io.BytesIO()
            axes.set(xlabel=x_label, ylabel=y_label)
            yield axes, url
            handles = [Line2D([], [], **self._look(name)) for name in names]
            labels = [CONTROL_CHARACTERS.sub(" ", name if len(name) <= 22 else f"{name[:21]}…") for name in names]
            figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False)
            figure.savefig(svg, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
            url.write(data_url("image/svg+xml", svg.getvalue()))


def thumbnail(values: Array) -> str:
    """A picture of one input: the image itself if it is one, else a trace of its numbers."""
    values = values.astype(np.float64)
    if values.ndim == 3 and values.shape[0] in (1, 3):
        values = values.transpose(1, 2, 0)
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[:, :, 0]
    is_image = (values.ndim == 2 and min(values.shape) >= 5) or (values.ndim == 3 and values.shape[2] == 3)
    low, high = values.min(), values.max()
    if not is_image or low < 0 or high > 1:  # normalised images are shown over their observed range
        values = (values - low) / ((high - low) or 1)
    if not is_image:
        return _trace(values.ravel())
    image, png = Image.fromarray((values * 255).round().astype(np.uint8)), io.BytesIO()
    image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    image.save(png, format="png")
    return data_url("image/png", png.getvalue())


def _trace(heights: Array) -> str:
    x, y = _thinned((np.linspace(0, 100, len(heights)), 95 - 90 * heights))
    points = " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x, y, strict=True))
    line = f'<polyline points="{points}" fill="none" stroke="{COLOURS[2]}"/>'
    return data_url(
        "image/svg+xml", f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 100 100">{line}</svg>'.encode()
    )


def _thinned(curve: Curve) -> Curve:
    kept = np.unique(np.linspace(0, len(curve[0]) - 1, MOST_POINTS).round().astype(int))
    return curve[0][kept], curve[1][kept]


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
