import torch
from torch import Tensor, nn

from oodscope import options
from oodscope.detectors.abnormality import DECODER, cells_of
from oodscope.errors import OodscopeError
from oodscope.features import Needs
from oodscope.perturb.distortions import as_planes, channels_first
from oodscope.recipes.base import Recipe
from oodscope.training.objective import Outputs, Step, Training
from oodscope.training.perceptron import first_weights, perceptron


class Reconstruction(Recipe, name="reconstruction"):
    """A decoder rebuilds the input from the embedding, for the `abnormality` detector (Hendrycks & Gimpel 2017).

    The loss is (1 − weight) · cross-entropy + weight · mean squared error, with the inputs' range as the unit. The
    decoder is not kept: the detector trains its own.
    """

    reads = Needs.EMBEDDING
    weight: float = 0.1

    def __post_init__(self) -> None:
        self.weight = options.number(self.weight, "`weight` of `reconstruction`", 0, 0.999)

    @property
    def label_weight(self) -> float:
        return 1 - self.weight

    def begin(self, training: Training) -> None:
        example = training.data.example
        if not isinstance(example, Tensor) or not (example.is_floating_point() or example.dtype == torch.uint8):
            raise OodscopeError(
                "`reconstruction` rebuilds tensors of pixels, audio features or floats, not tokens or files that "
                "the model prepares itself. Choose another recipe."
            )
        self._low = float(example.min())
        self._span = float(example.max()) - self._low or 1.0
        embedding = training.extractor(example[:2]).embedding
        assert embedding is not None
        self._widths = (embedding.shape[1], *DECODER, self._targets(example[:1]).shape[1])
        self._decoder = nn.ParameterList([first_weights(self._widths)])
        training.modules.append(self._decoder)

    def loss(self, step: Step, outputs: Outputs, extra: Outputs) -> Tensor:
        assert isinstance(step.inputs, Tensor)
        targets = self._targets(step.inputs)
        if targets.shape[1] != self._widths[-1]:
            raise OodscopeError("`reconstruction` needs inputs of one shape, also after augmenting. Resize them first.")
        rebuilt = perceptron(self._decoder[0], self._widths, outputs.embedding.float())
        return self.weight * nn.functional.mse_loss(rebuilt, targets)

    def _targets(self, inputs: Tensor) -> Tensor:
        return (cells_of(as_planes(channels_first(inputs)).float()).flatten(1) - self._low) / self._span
