"""Exact k-th nearest neighbours among unit vectors."""

import math
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from oodscope.stats.products import is_large, product, scratch

TILE = 2**26  # similarities held at once
GROUP = 8
BFLOAT16_ROUNDING = 2**-8


def has_bfloat16_products() -> bool:
    """Whether this CPU has matrix instructions for bfloat16; emulated, it is far slower than float32."""
    return bool(torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported())


class Neighbours:
    def __init__(self, bank: Tensor, k: int) -> None:
        self.bank, self.k = bank, k

    def mean_product(self, queries: Tensor) -> Tensor:
        """The mean of each query's k largest inner products with the bank, whose rows may have any length."""
        if self._fits_at_once(queries):
            return largest(product(queries, self.bank.T), self.k)[0].mean(dim=1)
        tiles = _tiles(queries, torch.arange(len(queries), device=queries.device), self.bank)
        return torch.cat([largest(similarities, self.k)[0].mean(dim=1) for _, similarities in tiles])

    def _fits_at_once(self, queries: Tensor) -> bool:
        if torch.compiler.is_compiling():
            return True
        return not is_large(queries, self.bank.T) and len(queries) * len(self.bank) <= TILE

    def kth_distance(self, queries: Tensor) -> Tensor:
        k = self.k
        if self._fits_at_once(queries):
            rows = _kth(product(queries, self.bank.T), k)
        else:
            rows = torch.empty(len(queries), dtype=torch.int64, device=queries.device)
            screened = queries.is_cpu and has_bfloat16_products()
            left = self._screen(queries, k, rows) if screened else torch.arange(len(queries), device=rows.device)
            for chunk, similarities in _tiles(queries, left, self.bank):
                rows[chunk] = _kth(similarities, k)
        # A difference, since 2 − 2·cosine loses every digit for close neighbours.
        distances: Tensor = torch.linalg.vector_norm(queries - self.bank.index_select(0, rows), dim=1)
        return distances

    @cached_property
    def _coarse(self) -> tuple[Tensor, Tensor, float, float]:
        """The centred bank in bfloat16, its centre, its longest row and its largest rounding error."""
        centre = self.bank.mean(dim=0)
        centred = self.bank - centre  # shifts a query's similarities equally, and shrinks their rounding
        coarse = centred.bfloat16()
        return coarse, centre, float(centred.norm(dim=1).max()), float(centred.sub_(coarse).norm(dim=1).max())

    def _screen(self, queries: Tensor, k: int, rows: Tensor) -> Tensor:
        """Shortlist in bfloat16 and rank the shortlist exactly. Fill in `rows`, and return the queries
        for which rounding could have kept a true neighbour off the list."""
        bank, centre, longest, bank_error = self._coarse
        coarse = queries.bfloat16()
        accumulation = queries.shape[1] * 2**-23 * longest
        errors = (queries - coarse).norm(dim=1) * (longest + bank_error) + bank_error + accumulation
        settled = torch.zeros(len(queries), dtype=torch.bool)
        for chunk, similarities in _tiles(coarse, torch.arange(len(queries)), bank):
            values, found = largest(similarities, min(len(bank), k + k // 2 + 16))
            exact = self._similarities(queries[chunk], found)
            kth, place = exact.kthvalue(found.shape[1] - k + 1, dim=1, keepdim=True)
            rows[chunk] = found.gather(1, place)[:, 0]
            cut = values.amin(dim=1).float()
            best_left_out = cut + cut.abs() * BFLOAT16_ROUNDING + errors[chunk] + queries[chunk] @ centre
            settled[chunk] = kth[:, 0] >= best_left_out
            if settled[chunk].float().mean() < 0.5:
                break  # the neighbours are too crowded for screening to pay
        return (~settled).nonzero()[:, 0]

    def _similarities(self, queries: Tensor, found: Tensor) -> Tensor:
        step = max(1, 2**19 // (found.shape[1] * queries.shape[1]))  # so that the gathered rows stay in cache
        parts = zip(queries.split(step), found.split(step), strict=True)
        gather = torch.nn.functional.embedding
        return torch.cat([(some[:, None] @ gather(rows, self.bank).mT)[:, 0] for some, rows in parts])


def _kth(similarities: Tensor, k: int) -> Tensor:
    values, found = largest(similarities, k)
    return found.gather(1, values.argmin(dim=1, keepdim=True)).view(-1)


def _tiles(queries: Tensor, rows: Tensor, bank: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Chunks of `rows` with their similarities to the whole bank, in one reused buffer."""
    if len(rows):
        chunks = rows.chunk(math.ceil(len(rows) * len(bank) / TILE))
        buffer = scratch(bank, len(chunks[0]), len(bank))
        for chunk in chunks:
            yield chunk, product(queries[chunk], bank.T, out=buffer[: len(chunk)])


def largest(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk` along rows, unsorted, and several times faster on a CPU.

    The k largest values lie in the k groups with the largest maxima, and maxima are cheap to take.
    """
    rows, width = values.shape
    groups = width // GROUP
    if torch.compiler.is_compiling() or groups < 4 * k or rows * width < 2**16 or not values.is_cpu:
        return values.topk(k, dim=1, sorted=False)
    grouped = values[:, : GROUP * groups].unflatten(1, (GROUP, groups))
    _, best = largest(grouped.amax(dim=1), k)
    members = (best[:, None, :] + torch.arange(GROUP)[:, None] * groups).flatten(1)
    members = torch.cat([members, torch.arange(GROUP * groups, width).expand(rows, -1)], dim=1)
    top, places = values.gather(1, members).topk(k, dim=1, sorted=False)
    return top, members.gather(1, places)
