"""Virtual outlier synthesis (Du et al., arXiv:2202.01197). The weights are not kept: the detector fits its own."""

import torch
from torch import Tensor, nn

from oodscope import options
from oodscope.detectors.vos import covariance_root, separation_loss, virtual_outliers, weighted_energy
from oodscope.errors import OodscopeError
from oodscope.features import Needs, two_class
from oodscope.recipes.base import Recipe
from oodscope.training.objective import Outputs, Step, Training


class VirtualOutlierSynthesis(Recipe, name="vos"):
    """Separates the energy of real rows from that of unlikely draws from each class's Gaussian."""

    reads = Needs.EMBEDDING
    weight: float = 0.1
    start: float = 0.4
    """The share of the training after which the term is added."""
    memory: int = 1000
    """About how many recent rows of each class the Gaussians follow."""

    def __post_init__(self) -> None:
        self.weight = options.number(self.weight, "`weight` of `vos`", 0)
        self.start = options.number(self.start, "`start` of `vos`", 0, 1)
        self.memory = options.whole_number(self.memory, "`memory` of `vos`", 2)

    def begin(self, training: Training) -> None:
        head, anatomy = training.extractor.head, training.extractor.anatomy
        if head is None or anatomy.head is None:
            raise OodscopeError(
                "`vos` sends virtual embeddings through the model's last layer, which must be linear and read the "
                "embedding. Leave embedding_layer out, or choose another recipe."
            )
        self._last, self._scale = training.extractor.model.get_submodule(anatomy.head.module), anatomy.scale
        classes, width = head.weight.shape
        self._gaussians = RecentGaussians(classes, width, self.memory)
        self._learned = nn.ParameterList([torch.ones(classes), torch.ones(()), torch.zeros(())])
        training.modules.extend([self._gaussians, self._learned])

    def loss(self, step: Step, outputs: Outputs, extra: Outputs) -> Tensor:
        weights, slope, offset = self._learned
        if step.progress < self.start:  # several processes need every weight to be used in every step
            return torch.zeros_like(slope) * (weights.sum() + slope + offset)
        self._gaussians.update(outputs.embedding.detach().float(), step.labels)
        virtual = self._logits(self._gaussians.outliers())
        energies = (weighted_energy(logits, weights.clamp_min(1e-6).log()) for logits in (outputs.logits, virtual))
        return self.weight * separation_loss(*(slope * energy + offset for energy in energies))

    def _logits(self, embedding: Tensor) -> Tensor:
        weight, bias = self._last.weight, self._last.bias
        assert isinstance(weight, Tensor) and isinstance(bias, Tensor | None)
        return two_class(self._scale * nn.functional.linear(embedding.to(weight), weight.flatten(1), bias), dim=1)


class RecentGaussians(nn.Module):
    """Moving averages in place of the paper's queues, which take classes × rows × dimensions of memory and time."""

    def __init__(self, classes: int, width: int, memory: int) -> None:
        super().__init__()
        self.memory = memory
        self.counts: Tensor
        self.means: Tensor
        self.covariance: Tensor
        for name, shape in {"counts": (classes, 1), "means": (classes, width), "covariance": (width, width)}.items():
            self.register_buffer(name, torch.zeros(shape))

    def update(self, rows: Tensor, labels: Tensor) -> None:
        members = nn.functional.one_hot(labels, len(self.means)).T.to(rows)
        arrived = members.sum(dim=1, keepdim=True)
        self.counts.add_(arrived).clamp_max_(self.memory).clamp_min_(arrived)
        self.means += (members @ rows - arrived * self.means) / self.counts.clamp_min(1)
        centred = rows - self.means[labels]
        self.covariance.lerp_(centred.T @ centred / len(rows), len(rows) / self.counts.sum())

    def outliers(self) -> Tensor:
        """One for each class seen so far."""
        return virtual_outliers(self.means[self.counts[:, 0] > 0], covariance_root(self.covariance))
