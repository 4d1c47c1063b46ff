"""The largest values of rows, and quantiles. On a CPU, NumPy finds them five to ten times as fast as torch."""

import numpy as np
import torch
from torch import Tensor

from oodscope.arrays import as_array

MOST_THREADS = 8  # NumPy works on one thread, but with vector instructions that outrun this many of torch's


def _numpy_is_faster(rows: Tensor) -> bool:
    if torch.compiler.is_compiling() or not rows.is_cpu or rows.numel() < 4096 or rows.element_size() < 4:
        return False
    return torch.get_num_threads() <= MOST_THREADS


def top_places(rows: Tensor) -> Tensor:
    """`argmax` of each row."""
    return torch.from_numpy(rows.numpy(force=True).argmax(axis=1)) if _numpy_is_faster(rows) else rows.argmax(dim=1)


def top_values(rows: Tensor, k: int) -> Tensor:
    """The k largest of each row, in any order."""
    if not _numpy_is_faster(rows):
        return rows.topk(k, dim=1, sorted=False).values
    return torch.from_numpy(np.partition(rows.numpy(), -k, axis=1)[:, -k:])


def quantiles(rows: Tensor, *shares: float) -> list[Tensor]:
    """Of each column, interpolated. `torch.quantile` is far slower, and refuses more than 2²⁴ values."""
    ordered = as_array(rows.T.clone(memory_format=torch.contiguous_format))
    ordered.sort(axis=1)
    columns, places = torch.from_numpy(ordered), [share * (len(rows) - 1) for share in shares]
    return [columns[:, int(at)].lerp(columns[:, int(np.ceil(at))], at % 1).to(rows.device) for at in places]
