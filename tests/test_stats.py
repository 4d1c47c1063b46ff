from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest

from oodscope import Features, Needs
from oodscope.arrays import unit_rows
from oodscope.stats import neighbours
from oodscope.stats.products import product
from oodscope.stats.summary import MomentsOf, SampleOf, Summariser


def summarise(request, shards):
    """Each shard is a list of batches."""
    summarisers = [Summariser([request], seed) for seed in range(len(shards))]
    for summariser, batches in zip(summarisers, shards, strict=True):
        for batch in batches:
            summariser.update(batch)
    for other in summarisers[1:]:
        summarisers[0].merge(other)
    return summarisers[0].finish()


def plain_moments(rows, labels):
    rows = rows.astype(np.float64)
    classes, inverse = np.unique(labels, return_inverse=True)
    means = np.stack([rows[labels == c].mean(axis=0) for c in classes])
    return means, np.cov((rows - means[inverse]).T, bias=True)


@given(st.integers(0, 999), st.lists(st.integers(0, 90), max_size=4), st.integers(1, 40), st.sampled_from([0, 1e6]))
def test_moments_are_the_same_however_the_rows_are_cut(seed, cuts, batch, offset):
    random = np.random.default_rng(seed)
    labels = np.sort(random.choice([-3, 0, 5, 11], 90))  # sorted, so that shards lack classes
    rows = random.normal(size=(90, 5)) + labels[:, None] + offset
    features, edges = Features(rows, labels=labels), [0, *sorted(cuts), 90]
    shards = [list(features[a:b].split(batch)) for a, b in pairwise(edges)]
    found = summarise(MomentsOf(), shards).gaussians[MomentsOf()]
    means, covariance = plain_moments(rows, labels)
    np.testing.assert_allclose(found.means, means, rtol=1e-12, atol=1e-12)
    np.testing.assert_allclose(found.covariance, covariance, atol=1e-8)
    np.testing.assert_allclose(found.total_covariance(), np.cov(rows.T, bias=True), atol=1e-7)


@pytest.mark.parametrize("batch", [5000, 20_000])
def test_large_float32_blocks_stay_accurate_and_invertible(batch):
    labels = torch.arange(20_000) % 7
    rows = (torch.randn(20_000, 300) + torch.randn(20_000, 1) * 5 + labels[:, None] + 1000).repeat(1, 2)
    found = summarise(MomentsOf(), [Features(rows, labels=labels).split(batch)]).gaussians[MomentsOf()]
    means, covariance = plain_moments(rows.numpy(), labels.numpy())
    np.testing.assert_allclose(found.covariance, covariance, rtol=1e-5)
    distances = ((rows.double().numpy() - means[labels]) @ found.whitening().numpy()) ** 2
    assert distances.sum(axis=1).mean() == pytest.approx(300, rel=0.01)  # the rank


def test_a_stream_may_reuse_its_buffer():
    def batches(buffer):
        return (Features(buffer.fill_(value)) for value in (1, 2, 6))

    assert summarise(MomentsOf(), [batches(torch.empty(2, 1))]).gaussians[MomentsOf()].means.item() == 3


@pytest.mark.parametrize("cuts", [[], [300], [15_000, 15_010]])
def test_a_sample_is_bounded_uniform_and_keeps_rows_together(cuts):
    request, rows = SampleOf(1000, Needs.EMBEDDING), torch.arange(20_000)
    shards = [Features(part[:, None], labels=part).split(700) for part in rows.tensor_split(cuts)]
    sample = summarise(request, shards).samples[request]
    assert len(sample.labels.unique()) == len(sample) == 1000
    assert torch.equal(sample.embedding[:, 0].long(), sample.labels)
    assert kstest(sample.labels / 20_000, "uniform").pvalue > 0.01


@given(st.integers(1, 60), st.integers(2000, 9000), st.sampled_from([3, 10**6]))
def test_largest_is_topk(k, width, levels):
    values = torch.randint(levels, (40, width), generator=torch.Generator().manual_seed(width)).float()
    top, places = neighbours.largest(values, k)
    assert torch.equal(top.sort(descending=True).values, values.topk(k).values)
    assert torch.equal(values.gather(1, places), top) and (places.sort().values.diff() > 0).all()


@pytest.mark.parametrize("screened", [False, True])
@pytest.mark.parametrize("crowd", [0, 600])
def test_neighbours_are_exact_in_tiles_and_after_screening(monkeypatch, screened, crowd):
    monkeypatch.setattr(neighbours, "TILE", 100_000)
    monkeypatch.setattr(neighbours, "has_bfloat16_products", lambda: screened)
    bank, queries = torch.randn(3000, 32), torch.randn(150, 32)
    bank[:crowd] = bank[0] + 0.02 * torch.randn(crowd, 32)  # closer together than bfloat16 can tell
    queries[::3] = bank[0] + 0.5 * torch.randn(50, 32)
    bank, queries = unit_rows(bank), unit_rows(queries)
    expected = torch.cdist(queries.double(), bank.double()).kthvalue(20).values
    np.testing.assert_allclose(neighbours.Neighbours(bank, 20).kth_distance(queries), expected, atol=3e-6)


@pytest.mark.parametrize("columns", [1000, 1001])
def test_a_single_row_product(columns):
    row, matrix = torch.randn(1, 300), torch.randn(columns, 300)
    np.testing.assert_allclose(product(row, matrix.T), row.double() @ matrix.double().T, atol=1e-4)
