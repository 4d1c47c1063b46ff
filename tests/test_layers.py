"""Inner layers: finding them in any model, and reading them from the one pass."""

import pytest
import torch
import torchvision
from torch import nn

import oodscope
from oodscope import OodscopeError
from oodscope.models.networks import lenet5, mlp, resnet18


class Functional(nn.Module):
    """Its activations are functions, so no module's output shows them."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third, self.head = (nn.Linear(6, 6) for _ in range(4))

    def forward(self, rows):
        return self.head(self.third(self.second(self.first(rows).relu()).tanh()).relu())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)

    def forward(self, tokens):
        return tokens + self.mix(tokens).tanh(), None


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(50, 8), nn.Linear(8, 3)
        self.blocks = nn.ModuleList(Block() for _ in range(8))

    def forward(self, input_ids):
        tokens = self.words(input_ids)
        for block in self.blocks:
            tokens = block(tokens)[0]
        return self.head(tokens[:, 0])


def inner(model, inputs, layers):
    return list(oodscope.extract(model, inputs, layers=layers).levels)[:-1]


@pytest.mark.parametrize(
    ("build", "shape", "stages", "late"),
    [
        (lambda: resnet18(width=4), (3, 32, 32), "stem stage1 stage2 stage3", "stage3.0 stage3 stage4.0"),
        (lenet5, (3, 28, 28), "block1 block2 block3.1", "block1 block2 block3.1"),
        (lambda: mlp((5,), width=8), (5,), "hidden1 hidden2", "hidden1 hidden2"),
        (lambda: nn.Linear(5, 3), (5,), "", ""),
        (
            lambda: torchvision.models.DenseNet(8, (2, 2), 8),
            (3, 32, 32),
            "features.pool0 features.transition1.relu features.transition1",
            "features.pool0 features.transition1.relu features.transition1",
        ),
    ],
)
def test_stages_and_late_blocks(build, shape, stages, late):
    model, inputs = build(), torch.rand(2, *shape)
    assert (inner(model, inputs, "stages"), inner(model, inputs, "late")) == (stages.split(), late.split())


def test_maps_are_averaged_and_the_style_signal_stays_first():
    model, inputs = resnet18(width=4).eval(), torch.rand(3, 3, 32, 32)
    passes = []
    model.register_forward_hook(lambda _, given, __: passes.append(len(given[0])))
    found = oodscope.extract(model, inputs, layers=["stage2", "stem"])
    assert passes == [3, 3]  # the examination, and then the data
    assert list(found.layers) == ["style", "stem", "stage2"] and list(found.levels) == ["stem", "stage2", "embedding"]
    torch.testing.assert_close(found.layers["stage2"], model[:3](inputs).mean(dim=(2, 3)))
    torch.testing.assert_close(found.style, oodscope.extract(model, inputs).style)


def test_activations_that_are_functions_are_included():
    model, rows = Functional(), torch.randn(5, 6)
    first, second, _ = oodscope.extract(model, rows, layers="stages").levels.values()
    torch.testing.assert_close(first, model.first(rows).relu())
    torch.testing.assert_close(second, model.second(first).tanh())


def test_a_transformer_is_sampled_evenly_and_its_padding_left_out():
    model, mask = Tokens(), (torch.arange(8) < torch.tensor([[8], [8], [7], [2]])).long()
    batch = {"input_ids": torch.randint(50, (4, 8)), "attention_mask": mask}  # as many tokens as dimensions
    found = oodscope.extract(model, batch, layers="stages")
    assert list(found.levels) == ["blocks.0:input", "blocks.1", "blocks.3", "blocks.5", "embedding"]
    tokens = model.blocks[1](model.blocks[0](model.words(batch["input_ids"]))[0])[0]
    torch.testing.assert_close(found.layers["blocks.1"], (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def test_a_module_named_like_a_part_does_not_replace_it():
    model = nn.Sequential()
    for name in ("style", "embedding", "hidden", "head"):
        model.add_module(name, nn.Linear(4, 4))
    rows = torch.randn(3, 4)
    found = oodscope.extract(model, rows, layers="style+embedding")
    torch.testing.assert_close(list(found.levels.values()), [model[:count](rows) for count in (1, 2, 3)])


@pytest.mark.parametrize(("layers", "message"), [("stage", r"(?s)no layer `stage`.*second: Linear"), (3, "a list")])
def test_bad_layers_are_refused(layers, message):
    with pytest.raises(OodscopeError, match=message):
        oodscope.extract(Functional(), torch.randn(5, 6), layers=layers)


def test_all_layers_are_the_distinct_inputs_of_the_inner_convolutions():
    network, images, seen = resnet18(width=8).eval(), torch.rand(3, 3, 32, 32), []
    for name, module in network.named_modules():
        if isinstance(module, nn.Conv2d) and "branch" in name:  # a shortcut reads what its branch does
            module.register_forward_pre_hook(lambda _, given: seen.append(given[0].mean(dim=(2, 3))))
    *levels, _ = oodscope.extract(network, images, layers="all").levels.values()
    seen.clear()
    network(images)
    assert len(levels) == 16
    torch.testing.assert_close(levels, seen)
