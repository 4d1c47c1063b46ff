"""Virtual outlier synthesis (Du et al., arXiv:2202.01197)."""

import torch
from torch import Tensor, nn

from oodscope import options
from oodscope.arrays import unit_rows
from oodscope.detectors.vos import weighted_energy
from oodscope.errors import OodscopeError
from oodscope.features import Needs, two_class
from oodscope.models.learned import learned_with, set_learned
from oodscope.recipes.base import Recipe
from oodscope.training.objective import Outputs, Step, Training

DRAWS = 10_000
RIDGE = 1e-4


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
            return 0 * torch.sum(weights + slope + offset)
        self._gaussians.update(outputs.embedding.detach().float(), step.labels)
        virtual = self._logits(self._gaussians.outliers())
        real, unreal = (slope * weighted_energy(logits, weights) + offset for logits in (outputs.logits, virtual))
        return self.weight * nn.functional.softplus(torch.cat([real, -unreal])).mean()  # the logistic loss

    def end(self, training: Training) -> None:
        model = training.extractor.model
        set_learned(model, learned_with(model) | {self.name: self._learned[0].tolist()})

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


def covariance_root(covariance: Tensor) -> Tensor:
    """L with LLᵀ = the covariance and a ridge, which grows with large features lest rounding leave it singular."""
    ridge = RIDGE * covariance.diagonal().mean().clamp_min(1)
    root: Tensor = torch.linalg.cholesky_ex(covariance + ridge * torch.eye(len(covariance)).to(covariance)).L
    return root


def virtual_outliers(centres: Tensor, root: Tensor) -> Tensor:
    """For each centre, the least likely of `DRAWS` Gaussian draws, in one draw.

    Its direction is uniform, and its squared Mahalanobis distance is the largest of that many χ² numbers.
    """
    from scipy.special import chdtri

    uniform = torch.rand(len(centres), 1, dtype=torch.float64).clamp_min(1e-12)
    distances = torch.from_numpy(chdtri(centres.shape[1], -(uniform.log() / DRAWS).expm1().numpy())).sqrt()
    return centres + (distances * unit_rows(torch.randn(centres.shape))).to(root) @ root.T
