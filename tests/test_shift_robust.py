"""Style shifts, synthetic outliers, and the recipe that trains on both."""

import math

import numpy as np
import pytest
import torch
from command import run
from scipy import ndimage
from torch import nn

import oodscope
from oodscope import OodscopeError
from oodscope.data.items import Items
from oodscope.models.networks import convnet, demo_network
from oodscope.perturb import pictures
from oodscope.perturb.canvas import canvas_for
from oodscope.perturb.outliers import OUTLIERS, synthetic_outliers
from oodscope.perturb.styles import STYLES, restyle

LABELS = torch.arange(60) % 3
SHAPES = [(1, 4, 4), (3, 16, 16), (5, 9, 23), (2, 61, 57)]


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def figures(shape=(3, 16, 16)):
    """A speckled patch in the middle of a black ground."""
    channels, height, width = shape
    top, left = height // 4, width // 4
    patch = 0.5 + torch.rand(len(LABELS), channels, height - 2 * top, width - 2 * left, generator=seeded()) / 2
    return nn.functional.pad(patch, [left, left, top, top])


def scenes(shape=(3, 16, 16)):
    return torch.rand(len(LABELS), *shape, generator=seeded())


def all_but(kinds, *kept):
    return [name for name in kinds if name not in kept]


class Spy(nn.Module):
    """Keeps the batches that it is trained on."""

    def __init__(self, shape):
        super().__init__()
        self.head, self.seen = nn.Linear(math.prod(shape), 3), []

    def forward(self, inputs):
        self.seen += [inputs.clone()] * self.training
        return self.head(inputs.flatten(1))


def shown(images, recipe, **options):
    spy = Spy(images.shape[1:]).eval()
    oodscope.train(spy, (images, LABELS), recipe, 1, batch_size=len(LABELS), **options)
    return spy.seen[-1]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("make", [figures, scenes, lambda shape: torch.zeros(60, *shape)])
def test_any_images_give_valid_images_that_the_seed_decides(shape, make):
    images = make(shape)
    for change in (
        lambda x, random: restyle(x, random, strength=2),
        lambda x, r: synthetic_outliers(x, LABELS[: len(x)], r),
    ):
        state, changed = torch.get_rng_state(), change(images, seeded())
        assert changed.shape == images.shape
        assert 0 <= changed.min() <= changed.max() <= 1
        assert torch.equal(changed, change(images, seeded()))
        assert not torch.equal(changed, change(images, seeded(1)))
        assert torch.equal(state, torch.get_rng_state())
        assert torch.equal(images, make(shape))
        assert [len(change(images[:rows], seeded())) for rows in (0, 1)] == [0, 1]


def test_figures_are_told_from_scenes(photos):
    crops = Items("image", [picture for picture, _ in photos])
    assert not pictures.are_figures(canvas_for(crops, "").pixels(crops))
    assert pictures.are_figures(figures())
    assert pictures.are_figures(1 - figures())


def test_blur_is_gaussian():
    images = scenes((1, 40, 40)).double()
    expected = ndimage.gaussian_filter(images.numpy(), (0, 0, 2, 2), truncate=6)
    found = pictures.blurred(images, torch.full((60, 1, 1, 1), 2 / 40).double())
    np.testing.assert_allclose(found[..., 12:-12, 12:-12], expected[..., 12:-12, 12:-12], atol=1e-6)


@pytest.mark.parametrize("name", STYLES)
def test_each_style_changes_its_share_of_images(name):
    images = figures().repeat(10, 1, 1, 1)[:, :1]
    changed = (restyle(images, seeded(), all_but(STYLES, name)) != images).flatten(1).any(dim=1)
    assert changed.float().mean() == pytest.approx(STYLES[name].of_figures, abs=0.08)


def test_no_strength_or_no_styles_change_nothing():
    assert torch.equal(restyle(figures(), seeded(), strength=0), figures())
    assert torch.equal(restyle(figures(), seeded(), STYLES), figures())


def test_excluding_colour_keeps_red_red():
    red = figures().repeat(5, 1, 1, 1) * torch.tensor([1.0, 0, 0]).view(3, 1, 1)
    kept, free = (restyle(red, seeded(), names).mean(dim=(2, 3)).argmax(dim=1) for names in (["colour"], []))
    assert (kept == 0).all()
    assert (free == 0).float().mean() < 0.7


def test_a_turn_is_one_of_the_six_that_are_not_upright():
    images = scenes()
    turned = synthetic_outliers(images, LABELS, seeded(), all_but(OUTLIERS, "turn"))
    views = torch.stack([each.rot90(k, (2, 3)) for each in (images, images.flip(3)) for k in (1, 2, 3)])
    distance, which = (views - turned).abs().amax(dim=(2, 3, 4)).min(dim=0)
    assert distance.max() < 1e-4
    assert len(which.unique()) == 6


def test_a_jigsaw_moves_pixels_and_loses_none():
    images = scenes((1, 12, 12))
    shuffled = synthetic_outliers(images, LABELS, seeded(), all_but(OUTLIERS, "jigsaw"))
    torch.testing.assert_close(shuffled.flatten(1).sort().values, images.flatten(1).sort().values)
    assert ((shuffled - images).abs().mean(dim=(1, 2, 3)) > 0.05).float().mean() > 0.9


def test_an_overlay_takes_another_class():
    labels = torch.tensor([2] * 50 + [0] * 9 + [1])
    images = torch.eye(3)[labels][..., None, None].expand(-1, -1, 4, 4)
    mixed = synthetic_outliers(images, labels, seeded(), all_but(OUTLIERS, "overlay"), figures=False)
    assert (mixed[torch.arange(60), labels] == 0.5).all()


@pytest.mark.parametrize("make", [scenes, figures])
def test_the_loss_evens_out_the_outliers_answers_and_among_figures_gives_them_a_class(make):
    spy = Spy((3, 16, 16)).eval()
    weight, bias = (each.detach().clone().requires_grad_() for each in spy.head.parameters())
    recipe = oodscope.recipe("shift-robust", strength=0, weight=0.3, ratio=2)
    oodscope.train(spy, (make(), LABELS), recipe, 1, batch_size=60, optimiser="sgd", rate=1e-3, weight_decay=0)
    labels = LABELS[torch.cdist(spy.seen[-1][:60].flatten(1), make().flatten(1)).argmin(dim=1)]
    known, outliers = (spy.seen[-1].flatten(1) @ weight.T + bias).split([60, 120])
    loss = -0.3 * outliers.log_softmax(dim=1).mean()
    if make is figures:
        known, outliers = (nn.functional.pad(each, (0, 1)) for each in (known, outliers))
        loss = loss - 0.3 * outliers.log_softmax(dim=1)[:, -1].mean()
    loss = loss + nn.functional.cross_entropy(known, labels)
    loss.backward()
    torch.testing.assert_close((weight - spy.head.weight) / 1.9e-3, weight.grad, atol=1e-5, rtol=1e-3)


def test_outliers_are_restyled_like_the_rest():
    kept = oodscope.recipe(
        "shift-robust", strength=1, ratio=5, exclude=all_but([*STYLES, *OUTLIERS], "inversion", "turn")
    )
    inverted = shown(figures()[:, :1], kept)[:, 0, 0, 0].round()
    assert [float(part.mean()) for part in inverted.split([60, 300])] == pytest.approx([0.4, 0.4], abs=0.15)


MEAN, DEVIATION = torch.tensor([[[0.2]], [[0.5]], [[-3.0]]]), torch.tensor([[[0.1]], [[2.0]], [[0.5]]])
FORMS = {
    "normalised": lambda images: (images - MEAN) / DEVIATION,
    "to 255": lambda images: images * 255,
    "channels last": lambda images: images.permute(0, 2, 3, 1),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_form_of_the_images_changes_nothing_that_is_learnt(form):
    recipe = "shift-robust,strength=1"
    expected = form(shown(figures(), recipe))
    assert (shown(form(figures()), recipe) - expected).abs().mean() < 1e-4 * expected.std()


def test_bytes_grey_planes_and_pictures_keep_their_form(photos):
    for inputs in (
        (scenes() * 255).byte(),
        scenes()[:, 0] - 7,
        scenes().half(),
        scenes() * torch.eye(3)[0].view(3, 1, 1),
    ):
        canvas = canvas_for(inputs, "")
        torch.testing.assert_close(canvas.restored(canvas.pixels(inputs), inputs), inputs)
    items = Items("image", [photos[0][0], photos[0][0], photos[1][0].convert("L")])
    canvas = canvas_for(items, "")
    restored = canvas.restored(canvas.pixels(items), items).values
    assert [each.size for each in restored] == [photos[0][0].size] * 3
    assert np.array_equal(restored[0], photos[0][0])


def test_a_short_run_on_few_rows_keeps_its_accuracy(digits):
    images, labels = digits["test"]
    model = oodscope.train(demo_network(), digits["train"], "shift-robust")
    assert (model(images).argmax(dim=1) == labels).float().mean() > 0.94


@pytest.mark.parametrize(
    ("recipe", "inputs", "message"),
    [
        ("shift-robust,exclude=color", scenes(), "must be one of .*colour.*turn.*not 'color'"),
        ("shift-robust,strength=-1", scenes(), "`strength` of `shift-robust` must be a number from 0 to 2"),
        ("shift-robust", scenes().flatten(1), r"needs images .* not inputs of shape \(768,\)"),
        (f"shift-robust,exclude={'/'.join(OUTLIERS)}", scenes(), "Every kind of outlier"),
    ],
)
def test_what_cannot_work_is_refused(recipe, inputs, message):
    with pytest.raises(OodscopeError, match=message):
        shown(inputs, recipe)


def test_convnet_ignores_brightness_and_contrast_at_any_size():
    for shape in [(1, 8, 8), (4, 30, 45), (3, 224, 224)]:
        model, images = convnet(shape, 7, width=4), 10 * torch.randn(3, *shape)
        assert sum(each.numel() for each in model.parameters()) < 50_000
        torch.testing.assert_close(model(images / 2 + 3), model(images), atol=1e-3, rtol=0)


def test_the_command_saves_a_model_that_carries_its_standardisation(tmp_path):
    np.savez(tmp_path / "train.npz", images=(figures().permute(0, 2, 3, 1) * 255).byte(), labels=LABELS)
    options = ["--model", "convnet,width=4", "--recipe", "shift-robust,exclude=colour/turn", "--epochs", "1"]
    run("train", tmp_path / "train.npz", *options, "--out", tmp_path / "model.safetensors")
    model = oodscope.load_model(tmp_path / "model.safetensors")
    torch.testing.assert_close(model(figures() + 0.5), model(figures()), atol=1e-4, rtol=0)
