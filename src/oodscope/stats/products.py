"""Matrix products, each sent to the faster library."""

import math

import numpy as np
import torch
from torch import Tensor

LARGE = 3 * 10**9  # multiplications; below this, waking a second library's threads costs more than it saves
STEP_COLUMNS = 64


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


class Staircase:
    """Multiplies by a D×d matrix, or a stack of them, and skips the zeros if the last d rows are upper triangular."""

    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix
        rows, columns = matrix.shape[-2:]
        step = max(STEP_COLUMNS, math.ceil(columns / 8))
        steps = [(matrix[..., at : at + step], rows - columns + at + step) for at in range(0, columns, step)]
        has_zeros = len(steps) > 1 and rows >= columns and not any(part[..., end:, :].any() for part, end in steps)
        self._steps = [part[..., :end, :] for part, end in steps] if has_zeros else []

    def __call__(self, rows: Tensor) -> Tensor:
        multiply = product if self._matrix.ndim == 2 else torch.matmul
        if (
            torch.compiler.is_compiling()
            or not (self._steps and rows.is_cpu)
            or len(rows) * self._matrix.numel() < 2**21
        ):
            return multiply(rows, self._matrix)
        return torch.cat([multiply(rows[:, : step.shape[-2]], step) for step in self._steps], dim=-1)


def as_staircase(axes: Tensor) -> Tensor:
    """Other orthonormal columns for the same subspace, with the zeros that `Staircase` skips."""
    rows, columns = axes.shape
    turn: Tensor = torch.linalg.qr(axes[-columns:].flip(0).T).Q
    return (axes @ turn.flip(1)).triu_(columns - rows)


def scratch(like: Tensor, rows: int, columns: int) -> Tensor:
    """An uninitialised matrix. NumPy asks the system for huge pages, which are far quicker to touch first."""
    if not like.is_cpu:
        return like.new_empty(rows, columns)
    return torch.from_numpy(np.empty((rows, columns * like.element_size()), np.uint8)).view(like.dtype)
