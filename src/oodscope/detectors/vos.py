"""The score of virtual outlier synthesis (Du et al. 2022, arXiv:2202.01197)."""

import torch
from torch import Tensor

from oodscope.detectors._rerunning import ModelDetector
from oodscope.detectors.base import fitted
from oodscope.errors import OodscopeError
from oodscope.features import Features
from oodscope.models.learned import learned_with
from oodscope.models.view import View


class WeightedEnergy(ModelDetector, name="vos"):
    """`energy` with the weight for each class that the `vos` recipe learned (Du et al. 2022)."""

    weights: Tensor = fitted()

    def inputs_wanted(self, example: Tensor) -> int:
        return 1

    @torch.no_grad()
    def fit_inputs(self, inputs: Tensor, model: View) -> None:
        weights = learned_with(model.extractor.model).get("vos", [])
        if model.head is not None or len(weights) != model.logits(inputs).shape[1]:
            raise OodscopeError(
                "`vos` needs the class weights that the `vos` recipe learns, and this classifier has none. Give the "
                "module or the file that training made (a bare state_dict lacks them), or use `energy`."
            )
        self.weights = torch.tensor(weights, device=model.device)

    def score_inputs(self, inputs: Tensor, features: Features, model: View) -> Tensor:
        assert features.logits is not None
        return weighted_energy(features.logits.to(model.device), self.weights)


def weighted_energy(logits: Tensor, weights: Tensor) -> Tensor:
    """−log Σ relu(weight) exp(logit), with a floor that keeps the gradient finite."""
    return -(logits + weights.clamp_min(1e-12).log()).logsumexp(dim=1)
