"""Which rows and raw inputs of a stream are kept."""

import numpy as np
import pytest
import torch

from oodscope import Features
from oodscope.data.batches import Source
from oodscope.data.items import Items
from oodscope.guard.conformal import Promise
from oodscope.guard.holdout import Holdout
from oodscope.guard.splitting import Spool, held_out
from oodscope.models.observing import Observation
from oodscope.processes import Team
from oodscope.stats.reservoir import Reservoir


def numbered(rows, texts=False):
    """Batches in which each row's input and embedding are its number."""
    numbers = torch.arange(float(rows))[:, None].split(37)
    raw = (Items("text", [str(int(each)) for each in batch]) if texts else batch for batch in numbers)
    seen = (
        Observation(inputs, batch[:, 0].long().numpy() % 3, np.arange(len(batch)), 0, {}, Features(batch))
        for batch, inputs in zip(numbers, raw, strict=True)
    )
    return Holdout.batches(seen, True, "data")


def raw_numbers(rows):
    return [int(each) for batch in rows.raw() for each in (batch.values if isinstance(batch, Items) else batch)]


@pytest.mark.parametrize("texts", [False, True])
@pytest.mark.parametrize("most", [None, 50, 2000])
def test_the_inputs_of_the_smallest_hashes_stay_with_their_rows(texts, most):
    rows = Holdout.join(numbered(1000, texts), most)
    expected = np.sort(rows.hashes.argsort()[:most])
    assert len(rows) == 1000 and raw_numbers(rows) == expected.tolist() == np.flatnonzero(rows.has_inputs).tolist()
    assert raw_numbers(rows.where(np.arange(1000) % 2 == 1).copy()) == expected[expected % 2 == 1].tolist()


@pytest.mark.parametrize("rows", [300, 20_000])
def test_a_split_keeps_few_inputs_and_those_in_the_holdout(rows):
    spool = Spool(numbered(rows), 50, Source(iter(())), Team())
    apart = held_out(spool.labels, spool.hashes, None, Promise(0.05, None, False), 0.2, 0, spool.input_limit)
    held = Holdout.join(spool.rows(apart), 50)
    assert raw_numbers(held) == np.sort(np.flatnonzero(apart)[held.hashes.argsort()[:50]]).tolist()
    assert sum(batch.has_inputs.sum() for batch in spool.rows(np.ones(rows, bool))) < 800
    spool.close()


def sampled(hashes, shards):
    reservoirs = [Reservoir(500) for _ in shards]
    for reservoir, rows in zip(reservoirs, shards, strict=True):
        for batch in rows.split(4096):
            reservoir.update(Features(batch[:, None].double()), hashes[batch])
    for other in reservoirs[1:]:
        reservoirs[0].merge(other)
    return reservoirs[0].finish().main[:, 0].long()


def test_a_sample_by_hash_does_not_depend_on_order_or_shards():
    random = torch.Generator().manual_seed(0)
    hashes = torch.randint(-(2**63), 2**63 - 1, (20_000,), generator=random)
    for shards in ([torch.arange(20_000)], torch.randperm(20_000, generator=random).tensor_split([100, 100, 7000])):
        assert torch.equal(sampled(hashes, shards), hashes.argsort()[:500])


@pytest.mark.parametrize("repeated", [-(2**63), 2**63 - 1])
def test_a_much_repeated_row_has_its_share_of_a_sample(repeated):
    hashes = torch.randint(-(2**63), 2**63 - 1, (40_000,), generator=torch.Generator().manual_seed(0))
    hashes[::4] = repeated
    assert (sampled(hashes, [torch.arange(40_000)]) % 4 == 0).double().mean() == pytest.approx(0.25, abs=0.06)
