"""Processes, precision and random numbers, set up for one run and put back after it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from oodscope.errors import OodscopeError

MIXED_PRECISION = {None: None, "float32": "no", "bfloat16": "bf16", "float16": "fp16"}


@contextmanager
def accelerated(precision: str | None, device: torch.device) -> Iterator[Any]:
    """An `Accelerator`. It finds the other processes, and the precision if that is None, from the launcher."""
    from accelerate import Accelerator, DistributedDataParallelKwargs, state

    if precision == "float16" and device.type == "cpu":
        raise OodscopeError("float16 training needs a GPU. On a CPU, use bfloat16 or float32.")
    ours = not state.is_initialized()
    try:
        try:
            accelerator = Accelerator(
                cpu=ours and device.type == "cpu" and not torch.cuda.is_available(),
                device_placement=False,
                mixed_precision=MIXED_PRECISION[precision],
                kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
            )
        except ValueError as error:
            raise OodscopeError(f"Cannot train in {precision}: {error} Leave the precision out.") from error
        yield accelerator
    finally:
        if ours:  # Accelerate keeps its first settings for the whole process, and has no public way to drop them
            state.AcceleratorState._reset_state(reset_partial_state=not torch.distributed.is_initialized())


@contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Seed the global generators, which dropout and datasets draw from, and restore the caller's afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            reseed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def reseed(*keys: int) -> int:
    """Seed the global generators from these numbers together, and return that seed."""
    seed = int(np.random.SeedSequence([len(keys), *keys]).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    return seed
