"""The abnormality module (Hendrycks & Gimpel 2017, arXiv:1610.02136), attached to a frozen classifier.

A decoder learns to rebuild ordinary inputs from the classifier's embedding. A head then learns to tell ordinary
inputs from distorted ones, given the logits, the embedding and where the rebuilding failed. The classifier is never
changed; one trained with the `reconstruction` recipe keeps more of its input in the embedding, as in the paper.
"""

import math
from typing import ClassVar

import torch
from torch import Generator, Tensor, nn

from oodscope import options, progress
from oodscope.data.batches import Reading
from oodscope.detectors._rerunning import ModelDetector
from oodscope.detectors.base import fitted
from oodscope.errors import OodscopeError
from oodscope.features import Features, Needs
from oodscope.models.view import View
from oodscope.perturb.distortions import DISTORTIONS, FOR_VECTORS, Range, as_planes, channels_first, distort
from oodscope.training.perceptron import fit_perceptron, perceptron
from oodscope.training.settings import Settings

DECODER, HEAD, RATE = (128, 256, 256), (512, 128), 1e-3
CODE_LIMIT = 4  # deviations
CODE_WEIGHT = 0.25  # so that the head leans on the errors, which carry over better to what it has not seen
MOST_CELLS = 3072  # a 32×32 colour image; larger inputs are averaged down to about this
SAMPLE_VALUES, FEWEST_ROWS, MOST_ROWS = 2**26, 20, 12_000


class Abnormality(ModelDetector, name="abnormality", needs=Needs.LOGITS | Needs.EMBEDDING | Needs.GRADIENTS):
    """Learned log-odds that the input is distorted, from how badly it is rebuilt (Hendrycks & Gimpel 2017)."""

    also_holds: ClassVar[str] = "the mean training input and a decoder trained to rebuild inputs"

    distortions: str | None = None
    """What the head learns to flag, such as `noise+blur+turn`. By default all that suit the inputs' shape."""
    rows: int | None = None
    """How many training inputs to learn from. By default up to 12,000, within 256 MB."""
    epochs: int = 5
    """Of the head; the decoder gets twice as many."""
    seed: int = 0

    typical: Tensor = fitted()
    """The mean input, as planes of cells."""
    scaling: Tensor = fitted()
    """The means and deviations of the logits and the embedding, side by side."""
    variance: Tensor = fitted()
    """Of ordinary inputs about that mean: the unit of the errors."""
    decoder: Tensor = fitted()
    head: Tensor = fitted()

    def _check_options(self) -> None:
        self._require_number("rows", FEWEST_ROWS, whole=True)
        self._require_number("epochs", 1, whole=True)
        self._require_number("seed", 0, 2**32, whole=True)
        for name in [] if self.distortions is None else str(self.distortions).split("+"):
            options.choice(name, "Each of `distortions`, joined by +,", DISTORTIONS)

    def inputs_wanted(self, example: Tensor) -> int:
        self._distortions_for(example[None])  # to refuse before the training data is read
        return self.rows or max(128, min(MOST_ROWS, SAMPLE_VALUES // example.numel()))

    def fit_inputs(self, inputs: Tensor, model: View) -> None:
        if len(inputs) < FEWEST_ROWS:
            raise OodscopeError(f"`abnormality` needs at least {FEWEST_ROWS} training rows, not {len(inputs)}.")
        random = Generator().manual_seed(self.seed)
        step = Reading(model_device=model.device.type).rows_per_batch(inputs.shape[1:])
        # The head must see the errors that the decoder makes on new inputs, not on those it was trained on.
        for_decoder, for_head = torch.randperm(len(inputs), generator=random).tensor_split(2)
        with torch.no_grad():
            self._fit_decoder([inputs[rows] for rows in for_decoder.split(step)], model)
            self._fit_head([inputs[rows] for rows in for_head.split(step)], model, random)

    def score_inputs(self, inputs: Tensor, features: Features, model: View) -> Tensor:
        evidence = self._evidence(inputs, features, model)
        return perceptron(self.head, (evidence.shape[1], *HEAD, 1), evidence)[:, 0]

    def _fit_decoder(self, batches: list[Tensor], model: View) -> None:
        outputs, pictures = [], []
        for batch in progress.track(batches, "Reading ordinary inputs", sum(map(len, batches))):
            outputs.append(_outputs(model.features(batch)))
            pictures.append(cells_of(_unit_planes(batch, model)))
        codes, targets = torch.cat(outputs), torch.cat(pictures)
        deviation, mean = torch.std_mean(codes, dim=0)
        # A unit that is nearly dead on ordinary inputs must not swamp the others when it wakes.
        self.scaling = torch.stack([mean, deviation.clamp_min(deviation.mean() / 4 + 1e-12)])
        self.typical = targets.mean(dim=0)
        by_cell = targets.var(dim=0)
        overall = by_cell.mean().clamp_min(1e-8)
        # Pixels share a unit, but each column of a flat row may have its own.
        self.variance = by_cell.where(by_cell > 1e-14, overall) if batches[0].ndim == 2 else overall
        codes, targets = self._codes(codes), ((targets - self.typical) / self.variance.sqrt()).flatten(1)
        settings = Settings(2 * self.epochs, rate=RATE, seed=self.seed)
        self.decoder = fit_perceptron(DECODER, codes, targets, nn.MSELoss(), settings, "Training the decoder")

    def _fit_head(self, batches: list[Tensor], model: View, random: Generator) -> None:
        names, values, parts = self._distortions_for(batches[0]), Range(model.low, model.span), []
        for batch in progress.track(batches, "Distorting", sum(map(len, batches))):
            clean = batch.to(model.device)
            for copy, inputs in enumerate([clean, *(distort(clean, names, values, random) for _ in range(2))]):
                evidence = self._evidence(inputs, model.features(inputs), model)
                parts.append((evidence[evidence.isfinite().all(dim=1)], float(copy > 0)))
        targets = torch.cat([rows.new_full((len(rows), 1), target) for rows, target in parts])
        if not targets.any():
            raise OodscopeError("The model gives NaN on distorted inputs. Choose other `distortions` or a detector.")
        evidence, settings = torch.cat([rows for rows, _ in parts]), Settings(self.epochs, rate=RATE, seed=self.seed)
        self.head = fit_perceptron(HEAD, evidence, targets, nn.BCEWithLogitsLoss(), settings, "Training the head")

    def _codes(self, outputs: Tensor) -> Tensor:
        """Bounded, or the huge logits of an input on the wrong scale would read as great confidence."""
        return ((outputs.to(self.scaling) - self.scaling[0]) / self.scaling[1]).clamp(-CODE_LIMIT, CODE_LIMIT)

    def _evidence(self, inputs: Tensor, features: Features, model: View) -> Tensor:
        """The scaled logits and embedding, and each cell's mean squared error of rebuilding."""
        codes = self._codes(_outputs(features))
        change = perceptron(self.decoder, (codes.shape[1], *DECODER, self.typical.numel()), codes)
        rebuilt = self.typical + change.view(-1, *self.typical.shape) * self.variance.sqrt()
        planes, grid = _unit_planes(inputs, model), (self.typical.shape[1], self.typical.shape[2])
        if planes.shape[2:] == grid:
            errors = (planes - rebuilt).square()
        else:  # the spread within a cell counts too, so that fine noise is not averaged away
            mean, mean_square = (nn.functional.adaptive_avg_pool2d(each, grid) for each in (planes, planes.square()))
            errors = (mean - rebuilt).square() + (mean_square - mean.square()).clamp_min(0)
        return torch.cat([codes * CODE_WEIGHT, (errors / self.variance).log1p().flatten(1)], dim=1)

    def _distortions_for(self, inputs: Tensor) -> list[str]:
        if not (inputs.is_floating_point() or inputs.dtype == torch.uint8) or inputs.ndim < 2:
            raise OodscopeError(
                f"`abnormality` rebuilds and distorts pixels, audio features or rows of floats, not {inputs.dtype} "
                f"inputs of shape {tuple(inputs.shape[1:])}. Choose another detector."
            )
        if self.distortions is None:
            return list(FOR_VECTORS if inputs.ndim == 2 else DISTORTIONS)
        names = self.distortions.split("+")
        if inputs.ndim == 2 and not set(names) <= set(FOR_VECTORS):
            raise OodscopeError(
                f"Flat inputs take only the distortions {' and '.join(FOR_VECTORS)}. For the others, give inputs "
                "their height and width, and flatten them in the model or in `preprocess`."
            )
        return names


def cells_of(planes: Tensor) -> Tensor:
    """What the decoder rebuilds: the planes, averaged down if they are large."""
    count, height, width = planes.shape[1:]
    rows = max(1, min(height, round(height * math.sqrt(MOST_CELLS / (count * height * width)))))
    return nn.functional.adaptive_avg_pool2d(planes, (rows, max(1, min(width, MOST_CELLS // (count * rows)))))


def _unit_planes(inputs: Tensor, model: View) -> Tensor:
    return (as_planes(channels_first(inputs)).to(model.device, torch.float32) - model.low) / model.span


def _outputs(features: Features) -> Tensor:
    assert features.logits is not None and features.embedding is not None
    return torch.cat([features.logits, features.embedding], dim=1).float()
