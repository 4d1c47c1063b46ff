"""The contract of detectors that run the model again."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor

from oodscope.detectors.base import Detector
from oodscope.features import Features, Needs
from oodscope.models.view import View


class ModelDetector(Detector, needs=Needs.LOGITS | Needs.GRADIENTS):
    """A detector that works on raw inputs and may run the model again. It is used through a guard.

    A guard calls `_fit`, `fit_inputs`, `tune_inputs` and then `score_inputs`; only the last must be implemented.
    """

    reruns_model: ClassVar[bool] = True

    def inputs_wanted(self, example: Tensor) -> int:
        """How many raw training inputs like this one `fit_inputs` should get."""
        return 0

    def fit_inputs(self, inputs: Tensor, model: View) -> None:
        """Set fitted tensors from a uniform sample of raw training inputs."""

    def tune_inputs(self, ordinary: Sequence[Tensor], negatives: Sequence[Tensor], model: View) -> None:
        """As `tune`, on batches of raw inputs."""

    def score_inputs(self, inputs: Tensor, features: Features, model: View) -> Tensor:
        """Score a batch of raw inputs. `features` are theirs, with the parts that this detector needs."""
        raise NotImplementedError

    @property
    def tunes_without_negatives(self) -> bool:
        return self.negatives == "unused" and type(self).tune_inputs is not ModelDetector.tune_inputs

    def score(self, features: Features) -> Tensor:
        self.require(Needs.LOGITS)
        raise AssertionError("stored features never have gradients")
