"""Matrix products, each sent to the faster library."""

import numpy as np
import torch
from torch import Tensor

LARGE = 2**32  # multiplications; below this, waking a second library's threads costs more than it saves


def is_large(left: Tensor, right: Tensor) -> bool:
    return left.numel() * right.shape[1] >= LARGE


def product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`left @ right`. NumPy's BLAS computes only half of a symmetric `x.T @ x`, and beats MKL on AMD."""
    if left.is_cpu and left.dtype != torch.bfloat16 and is_large(left, right):
        with np.errstate(all="ignore"):  # NaN rows give NaN scores quietly, as they do in torch
            result = np.matmul(left.numpy(), right.numpy(), out=None if out is None else out.numpy())
        return torch.from_numpy(result)
    return torch.mm(left, right, out=out)
