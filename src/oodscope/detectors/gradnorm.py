from torch import Tensor

from oodscope.detectors.base import Detector, Supplied
from oodscope.features import Needs


class GradNorm(Detector, name="gradnorm", needs=Needs.LOGITS | Needs.EMBEDDING):
    """Minus the size of the head's gradient towards a uniform softmax (Huang et al. 2021, arXiv:2110.00218).

    That gradient is (p − u) fᵀ, so its 1-norm needs no backward pass.
    """

    def _score(self, features: Supplied) -> Tensor:
        from_uniform = features.logits.softmax(dim=1).sub_(1 / features.logits.shape[1])
        return -from_uniform.abs_().sum(dim=1) * features.embedding.abs().sum(dim=1)
