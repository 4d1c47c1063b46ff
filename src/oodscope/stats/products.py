"""Matrix products, each sent to the faster library."""

import math

import numpy as np
import torch
from torch import Tensor

LARGE = 3 * 10**9  # multiplications; below this, waking a second library's threads costs more than it saves
STRIP = 64  # the fewest rows and columns of a product that runs at full speed


def is_large(left: Tensor, right: Tensor) -> bool:
    return left.numel() * right.shape[1] >= LARGE


def product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`left @ right`. NumPy's BLAS computes only half of a symmetric `x.T @ x`, and beats MKL on AMD."""
    if torch.compiler.is_compiling():
        return left @ right
    if left.is_cpu and left.dtype != torch.bfloat16 and is_large(left, right):
        with np.errstate(all="ignore"):  # NaN rows give NaN scores quietly, as they do in torch
            result = np.matmul(left.numpy(), right.numpy(), out=None if out is None else out.numpy())
        return torch.from_numpy(result)
    if left.is_cpu and len(left) == 1 and out is None and right.numel() >= 2**18 and right.T.is_contiguous():
        # MKL gives a single row one thread; as a batch of slices it gets them all.
        slices = right.T.unflatten(0, (math.gcd(right.shape[1], torch.get_num_threads()), -1))
        return torch.bmm(left.expand(len(slices), 1, -1), slices.mT).view(1, -1)
    return torch.mm(left, right, out=out)


class Whitener:
    """Multiplies by a matrix, or a stack of them. If they are upper triangular, it skips most of the zeros."""

    def __init__(self, matrix: Tensor) -> None:
        self._matrix, width = matrix, matrix.shape[-1]
        step = max(STRIP, math.ceil(width / 8))
        strips = [(matrix[..., at : at + step], at + step) for at in range(0, width, step)]
        worthwhile = matrix.is_cpu and matrix.shape[-2] == width > step
        triangular = worthwhile and not any(strip[..., end:, :].any() for strip, end in strips)
        self._strips = [strip[..., :end, :] for strip, end in strips] if triangular else []

    def __call__(self, rows: Tensor) -> Tensor:
        multiply = product if self._matrix.ndim == 2 else torch.matmul
        if torch.compiler.is_compiling() or not self._strips or len(rows) < STRIP:
            return multiply(rows, self._matrix)
        return torch.cat([multiply(rows[:, : strip.shape[-2]], strip) for strip in self._strips], dim=-1)


def scratch(like: Tensor, rows: int, columns: int) -> Tensor:
    """An uninitialised matrix. NumPy asks the system for huge pages, which are far quicker to touch first."""
    if not like.is_cpu:
        return like.new_empty(rows, columns)
    return torch.from_numpy(np.empty((rows, columns * like.element_size()), np.uint8)).view(like.dtype)
