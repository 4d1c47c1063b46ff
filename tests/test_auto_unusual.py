"""`auto` is the default, so it must fit whatever a plainer detector would."""

import numpy as np
import pytest
import torch
from PIL import Image
from synthetic import assert_same_findings
from torch import nn

import oodscope
from oodscope import OodscopeError
from oodscope.data.hashing import row_hashes
from oodscope.data.items import Clip, Items
from oodscope.guard import rehearsal
from oodscope.models.fingerprint import Probe
from oodscope.perturb.outliers import OUTLIERS
from oodscope.perturb.sounds import restyle_sounds, sound_outliers
from oodscope.perturb.styles import STYLES


def flat(*shape, classes=3):
    hidden = nn.Linear(int(np.prod(shape)), 12), nn.ReLU(), nn.Linear(12, 12), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(12, classes))


def rehearsed(guard):
    return "synthetic outliers" in guard.scorer.tuning


class Routed(nn.Module):
    def __init__(self, route):
        super().__init__()
        self.first, self.extra, self.last, self.head = (nn.Linear(8, width) for width in (8, 8, 8, 3))
        self.route = route

    def forward(self, rows):
        return self.head(self.last(self.route(self.extra, self.first(rows), rows[:, 0] > 0)).relu())


def expert(layer, hidden, chosen):
    routed = hidden.clone()
    routed[chosen] = layer(hidden[chosen])
    return routed


@pytest.mark.parametrize("route", [expert, lambda layer, hidden, chosen: layer(hidden) if chosen.all() else hidden])
def test_a_layer_that_only_some_inputs_reach_is_not_read(route):
    train, holdout = torch.rand(2, 100, 8)
    guard = oodscope.fit(Routed(route), train, holdout)
    assert guard.check(torch.stack([train[0], -100 * train[0]])).verdict[1] == "novel"


def test_a_loop_over_steps_may_be_shorter_than_in_the_first_batch():
    class Looped(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.GRUCell(3, 8), nn.Linear(8, 2)

        def forward(self, steps):
            state = None
            for step in steps.unbind(1):
                state = self.cell(step, state)
            return self.head(state)

    train, holdout = ([torch.randn(40, length, 3) for length in (12, 3)] for _ in range(2))
    assert len(oodscope.fit(Looped(), iter(train), iter(holdout)).check(torch.randn(5, 7, 3))) == 5


def test_an_axis_as_long_as_the_examples_is_not_taken_for_the_batch():
    class StepsFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.steps = nn.Linear(5, 8), nn.GRU(8, 8)
            self.last, self.head = nn.Linear(8, 8), nn.Linear(8, 2)

        def forward(self, rows):
            return self.head(self.last(self.steps(self.first(rows).transpose(0, 1))[0][-1]))

    assert len(oodscope.fit(StepsFirst(), *torch.randn(2, 50, 4, 5)).check(torch.randn(7, 4, 5))) == 7


@pytest.mark.parametrize("outliers", [None, torch.ones(20, 6).cumsum(0)])
def test_a_group_that_tunes_sets_no_threshold(outliers):
    rows = torch.randn(600, 6)
    guard = oodscope.fit(None, unseen=rows, groups=np.arange(600) // 10, outliers=outliers)
    aside = np.isin(row_hashes(rows), guard.used.set_aside).reshape(60, 10)
    assert aside.any() and (aside.all(axis=1) == aside.any(axis=1)).all()


def test_near_copies_of_a_row_that_tunes_set_no_threshold():
    frames = (torch.randn(60, 1, 100) + 0.2 * torch.randn(60, 8, 100)).flatten(0, 1)
    guard = oodscope.fit(None, torch.randn(300, 100), frames, outliers=1.1 * torch.randn(100, 100))
    aside = np.isin(row_hashes(frames), guard.used.set_aside).reshape(60, 8)
    assert aside.sum() == 240 and (aside.all(axis=1) == aside.any(axis=1)).all()


@pytest.mark.parametrize("refusal", [ValueError, KeyError])
def test_preprocessing_may_refuse_the_changed_copies(refusal):
    def only_masks(images):
        if len(images) > 2 and not torch.equal(images, images.round()):
            raise refusal("not a mask")
        return images

    train, holdout = torch.rand(2, 100, 1, 6, 6).round()
    with pytest.warns(UserWarning, match="without a rehearsal.*not a mask"):
        assert not rehearsed(oodscope.fit(flat(36), train, holdout, preprocess=only_masks))


@pytest.mark.parametrize(
    ("shape", "dtype", "changed"),
    [
        ((8, 8, 3), torch.uint8, True),
        ((8, 8), torch.float64, True),
        ((2, 5, 9), torch.bfloat16, True),
        ((1, 4, 40), torch.float32, False),
        ((6, 5, 5), torch.float32, False),
        ((1, 4, 4, 4), torch.float32, False),
        ((3, 20), torch.float32, False),
    ],
)
def test_only_images_are_changed_and_the_promise_holds(shape, dtype, changed):
    train, holdout, fresh = (200 * torch.rand(3, 300, *shape)).to(dtype)
    model = flat(*shape).to(dtype if dtype.is_floating_point else torch.float32)
    state = torch.get_rng_state()
    guard = oodscope.fit(model, train, holdout, preprocess=lambda images: images / 200)
    assert rehearsed(guard) == changed and torch.equal(state, torch.get_rng_state())
    assert np.mean(guard.check(fresh).verdict == "novel") < 0.12


def test_the_rehearsal_keeps_to_the_batch_size():
    model, sizes = flat(36), []
    model.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))
    assert rehearsed(oodscope.fit(model, *torch.rand(2, 100, 1, 6, 6), batch_size=5)) and max(sizes) == 5


def test_few_large_inputs_are_kept():
    kept = [rehearsal.rows_to_keep(Probe("tensor", shape)) for shape in ((3, 1024, 1024), (3, 16, 224, 224))]
    assert kept == [64, 0]
    photos = Items("image", [Image.new(mode, (1600, 2)) for mode in ("RGB", "P", "I;16")]).abridged()
    assert [each.size for each in photos.values] == [(400, 1)] * 3
    assert len(Items("audio", [Clip(np.zeros(1000), 10)]).abridged().values[0].samples) == 300


@pytest.mark.parametrize(("exclude", "outliers"), [([*OUTLIERS], False), ("/".join(STYLES), True)])
def test_with_every_change_of_a_kind_excluded_there_is_no_allowance(model, digits, exclude, outliers):
    guard = oodscope.fit(model, digits["train"], digits["holdout"], exclude=exclude)
    assert rehearsed(guard) == outliers and not len(guard.detector.allowance)


def test_shifted_examples_never_set_a_threshold():
    train, holdout, shifted = torch.randn(3, 100, 6)
    guard = oodscope.fit(None, train, holdout, shifted=shifted)
    with pytest.raises(OodscopeError, match="100 that also shaped the detector"):
        guard.recalibrate(shifted)


@pytest.mark.parametrize("attacked", [False, True])
def test_the_order_of_the_examples_does_not_matter(attacked):
    model, (train, holdout, novel) = flat(6), torch.randn(3, 100, 6)
    first, second = (
        oodscope.fit(model, train, holdout[order], outliers="fgsm" if attacked else novel[order] + 1)
        for order in (torch.arange(100), torch.randperm(100))
    )
    assert_same_findings(first.check(novel), second.check(novel))


def test_a_guard_says_when_its_file_holds_inputs():
    train, holdout = torch.randn(2, 100, 6)
    tabled, plain = (str(oodscope.fit(flat(6)[1:], train, holdout, name)) for name in ("auto", "knn"))
    assert "no inputs" in plain and "no inputs" not in tabled


def test_odd_sounds():
    random, ramp = np.random.default_rng(0), np.arange(0, 20_000, 200, dtype=np.float32)
    empty = [Clip(ramp[:0], 8000)] * 10
    assert not any(len(each.samples) for each in restyle_sounds(sound_outliers(empty, random), random))
    assert min(each.samples.max() for each in restyle_sounds([Clip(ramp, 8000)] * 10, random)) > 100
    for each in sound_outliers([Clip(ramp, 8000)] * 10, random, exclude=["shuffle", "static"]):
        np.testing.assert_array_equal(each.samples, ramp[::-1])
