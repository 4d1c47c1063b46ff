"""Hashes of rows, to find the same input in two places."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from oodscope.arrays import Array, as_array


def row_hashes(rows: Tensor) -> Array:
    """One int64 a row. Equal values give equal hashes, whatever their type and shape."""
    values = np.ascontiguousarray(as_array(rows.flatten(1).to(torch.float32)))
    digests = b"".join(hashlib.sha256(row).digest()[:8] for row in values)
    return np.frombuffer(digests, dtype="<i8").astype(np.int64)
