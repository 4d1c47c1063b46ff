"""The training loop: against a bare PyTorch loop, on every kind of data, when interrupted, and in two processes."""

import copy
import math
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import oodscope
from oodscope import Augment, OodscopeError, Recipe
from oodscope.models.networks import demo_network
from oodscope.training.settings import Settings


def blobs(rows=90, classes=3):
    generator, labels = torch.Generator().manual_seed(0), torch.arange(rows) % classes
    return torch.randn(rows, 5, generator=generator) + 4 * torch.eye(classes, 5)[labels], labels


def accuracy(model, inputs, labels):
    return float((model(inputs).argmax(dim=1) == labels).float().mean())


def assert_same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=tolerance, atol=tolerance)


class Noisy(Dataset):
    """Draws from all three global generators, as users' transforms do."""

    def __init__(self, inputs, labels):
        self.inputs, self.labels = inputs, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        noise = torch.rand(()) + random.random() + np.random.random()
        return self.inputs[row] + noise / 50, int(self.labels[row])


class Stop(Recipe):
    """Interrupts the run, while `Stop.at` is set."""

    at = None

    def loss(self, step, outputs, extra):
        if Stop.at is not None and step.progress >= Stop.at:
            raise KeyboardInterrupt
        return 0.0


@pytest.mark.parametrize("optimiser", ["sgd", "adamw"])
def test_it_is_the_textbook_loop(optimiser):
    inputs, labels = blobs()
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3, bias=False))
    model[0].bias.requires_grad_(False)  # its gradient is rounding noise, which Adam would magnify
    bare = copy.deepcopy(model)
    stepper = {
        "sgd": lambda: torch.optim.SGD(bare.parameters(), 0.05, momentum=0.9, nesterov=True, weight_decay=5e-4),
        "adamw": lambda: torch.optim.AdamW(bare.parameters(), 0.002, weight_decay=0.01),
    }[optimiser]()
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(stepper, 6)
    for _ in range(6):
        stepper.zero_grad()
        nn.functional.cross_entropy(bare(inputs), labels).backward()
        stepper.step()
        schedule.step()
    trained = oodscope.train(model, (inputs, labels), epochs=6, optimiser=optimiser, batch_size=90, warm_up=0)
    assert trained is model and not model.training and all(each.grad is None for each in model.parameters())
    assert_same_weights(model, bare, 1e-5)


def test_the_rate_rises_and_then_falls():
    shares = [Settings(warm_up=0.2).share_of_rate(step, 10) for step in (0, 1, 2, 6, 9)]
    assert shares == pytest.approx([0.5, 1, 1, 0.5, (1 + math.cos(7 / 8 * math.pi)) / 2])


def test_objectives_add_up_and_share_one_forward_pass():
    class Extra(Recipe):
        shift: float = 0.0
        label_weight = 0.5

        def extra_inputs(self, step):
            return step.inputs[:10] * 0 + self.shift

        def loss(self, step, outputs, extra):
            return extra.logits.square().mean() + outputs.logits[:, 0].mean()

    inputs, labels = blobs()
    model, passes = nn.Linear(5, 3), []
    bare = copy.deepcopy(model)
    extras = sum(bare(torch.full((1, 5), shift)).square().mean() + bare(inputs)[:, 0].mean() for shift in (1.0, -2.0))
    (0.25 * nn.functional.cross_entropy(bare(inputs), labels) + extras).backward()
    model.register_forward_hook(lambda module, given, _: passes.append(len(given[0])) if module.training else None)
    settings = {"optimiser": "sgd", "rate": 0.1, "weight_decay": 0, "batch_size": 90}
    oodscope.train(model, (inputs, labels), [Extra(shift=1.0), Extra(shift=-2.0)], 1, **settings)
    assert passes == [110]
    torch.testing.assert_close(model.weight, bare.weight - 0.19 * bare.weight.grad)  # Nesterov's first step


FORMS = {
    "arrays": lambda x, y: (x.double().numpy(), y.numpy()),
    "names": lambda x, y: (x, np.array(["ant", "bee", "cow"])[y]),
    "from one": lambda x, y: (x, y + 1),
    "tensor dataset": TensorDataset,
    "dataset": Noisy,
    "loader": lambda x, y: DataLoader(Noisy(x, y), 8, shuffle=True),
    "generator": lambda x, y: iter(DataLoader(TensorDataset(x, y), 7)),
    "features": lambda x, y: oodscope.Features(x, labels=y),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_data_trains(form):
    inputs, labels = blobs(97)  # the loader's last batch has one row, which batch normalisation refuses
    model = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))
    assert accuracy(oodscope.train(model, FORMS[form](inputs, labels), rate=0.02), inputs, labels) > 0.95


@pytest.mark.parametrize("ending", [nn.Softmax(dim=1), nn.LogSoftmax(dim=1)])
def test_a_trailing_softmax_is_not_applied_twice(ending):
    plain = nn.Linear(5, 3)
    ended = nn.Sequential(copy.deepcopy(plain), ending)
    assert_same_weights(oodscope.train(ended, blobs(), epochs=2)[0], oodscope.train(plain, blobs(), epochs=2), 1e-6)


def test_one_logit_trains_as_two_classes():
    inputs, labels = blobs(classes=2)
    model = oodscope.train(nn.Linear(5, 1), (inputs, labels), rate=0.1)
    assert ((model(inputs)[:, 0] > 0) == labels).float().mean() > 0.95


def test_dictionary_batches_of_any_length_train():
    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(9, 8), nn.Linear(8, 2)

        def forward(self, input_ids, attention_mask):
            return self.head((self.words(input_ids) * attention_mask[..., None]).sum(1) / attention_mask.sum(1, True))

    labels = torch.arange(60) % 2
    mask = (torch.arange(12) < torch.randint(1, 13, (60, 1))).long()
    batch = {"input_ids": (torch.randint(1, 5, (60, 12)) + 4 * labels[:, None]) * mask, "attention_mask": mask}
    assert (oodscope.train(Bag(), (batch, labels), rate=0.05)(**batch).argmax(dim=1) == labels).all()


def test_the_seed_decides_and_the_callers_generators_are_untouched():
    start = nn.Sequential(nn.Linear(5, 8), nn.Dropout(), nn.Linear(8, 3))
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    one, same, other = (oodscope.train(copy.deepcopy(start), Noisy(*blobs()), epochs=2, seed=s) for s in (1, 1, 2))
    assert_same_weights(one, same)
    assert not torch.equal(one[0].weight, other[0].weight)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (random.getstate(), np.random.get_state()[1].tolist())


@pytest.mark.parametrize(
    ("form", "optimiser", "recipe"),
    [("pair", "sgd", "source-awareness"), ("dataset", "adamw", "plain"), ("loader", "adamw", "plain")],
)
def test_a_resumed_run_ends_with_the_same_weights(form, optimiser, recipe, digits, tmp_path, monkeypatch):
    inputs, labels = (part[:100] for part in digits["train"])
    start, out = demo_network(), tmp_path / "model.safetensors"

    def train(model, epochs=4):
        loader = DataLoader(Noisy(inputs, labels), 25, shuffle=True, generator=torch.Generator().manual_seed(3))
        data = {"pair": (inputs, labels), "dataset": Noisy(inputs, labels), "loader": loader}[form]
        return oodscope.train(model, data, [recipe, Stop()], epochs, out=out, optimiser=optimiser, augment=Augment(1))

    unbroken = train(copy.deepcopy(start))
    out.unlink()
    monkeypatch.setattr(Stop, "at", 0.6)
    with pytest.raises(KeyboardInterrupt):
        train(copy.deepcopy(start))
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors.checkpoint"]
    monkeypatch.setattr(Stop, "at", None)
    with pytest.raises(OodscopeError, match="unfinished run with other epochs"):
        train(demo_network(), epochs=5)
    assert_same_weights(train(demo_network()), unbroken)  # from other first weights, so it must have resumed
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("rate", [1e4, 1e30])
def test_divergence_is_named_and_undone(rate):
    model = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3))
    before = copy.deepcopy(model)
    with pytest.raises(OodscopeError, match=r"diverged in epoch 1.*Lower the learning rate"):
        oodscope.train(model, blobs(), optimiser="sgd", rate=rate)
    assert_same_weights(model, before)


def test_a_diverged_run_leaves_no_checkpoint(tmp_path):
    class Explode(Recipe):
        def loss(self, step, outputs, extra):
            return math.inf if step.progress > 0.5 else 0.0

    with pytest.raises(OodscopeError, match="diverged in epoch 3"):
        oodscope.train(nn.Linear(5, 3), blobs(), Explode(), 4, out=tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())


def test_a_trained_model_keeps_its_order_of_classes():
    inputs, labels = blobs(240, classes=3)
    model = oodscope.train(nn.Linear(5, 3), (inputs, labels), rate=0.1)
    levels = np.array(["low", "medium", "high"])
    with pytest.raises(OodscopeError, match=r"trained already.*high as output 2"):
        oodscope.train(model, (inputs, levels[labels]))
    assert accuracy(oodscope.train(model, (inputs, levels[labels]), classes=levels, rate=0.1), inputs, labels) > 0.95
    as_sorted_text = np.array(["1", "10", "2"])
    assert accuracy(oodscope.train(model, (inputs, as_sorted_text[labels]), rate=0.1), inputs, labels) > 0.95


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_train_as_full_ones(dtype):
    half = nn.Linear(5, 3).to(dtype)
    full = oodscope.train(copy.deepcopy(half).float(), blobs(), rate=1e-3)
    assert_same_weights(oodscope.train(half, blobs(), rate=1e-3), full.to(dtype))


def test_a_frozen_layer_stays_whole_and_inference_mode_is_no_obstacle():
    model = nn.Sequential(nn.BatchNorm1d(5).requires_grad_(False), nn.Linear(5, 3))
    before = copy.deepcopy(model)
    with torch.inference_mode():
        oodscope.train(model, blobs(), epochs=1)
    assert_same_weights(model[0], before[0])
    assert not torch.equal(model[1].weight, before[1].weight)


def test_each_run_has_its_own_precision():
    model, seen = nn.Linear(5, 3), []
    model.register_forward_hook(lambda module, _, output: seen.append(output.dtype) if module.training else None)
    for precision in ("bfloat16", None, "bfloat16", "float32"):
        oodscope.train(model, blobs(), epochs=1, batch_size=90, precision=precision)
    assert seen == [torch.bfloat16, torch.float32] * 2 and model.weight.dtype == torch.float32


def test_two_processes_give_the_weights_of_one(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch, oodscope\n"
        "torch.manual_seed(0)\n"
        "rows = torch.randn(45, 5)\n"  # three batches of 15, which two processes cannot share evenly
        "oodscope.train('mlp,width=8', (rows, rows.argmax(1)), epochs=3, optimiser='sgd', out=sys.argv[1])\n"
    )
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    subprocess.run([*launch, "--nproc-per-node", "2", script, tmp_path / "two"], check=True, timeout=300)
    torch.manual_seed(0)
    rows = torch.randn(45, 5)
    alone = oodscope.train("mlp,width=8", (rows, rows.argmax(1)), epochs=3, optimiser="sgd")
    assert_same_weights(oodscope.load_model(tmp_path / "two"), alone, 1e-5)


def test_augmenting_moves_and_mirrors_each_image_alone():
    images = torch.zeros(2000, 1, 7, 7)
    images[:, 0, 3, 1] = 1
    places = Augment(shift=1, flip=True)(images).nonzero()
    assert len(places) == 2000
    assert set(map(tuple, places[:, 2:].tolist())) == {(y, x) for y in (2, 3, 4) for x in (0, 1, 2, 4, 5, 6)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": blobs()[0]}, "needs labels"),
        ({"train": blobs(classes=4)}, "3 outputs, but the data has 4 labels"),
        ({"train": (blobs()[0].index_fill(0, torch.tensor(7), torch.nan), blobs()[1])}, "input 7 holds NaN"),
        ({"train": (torch.zeros(0, 5), torch.zeros(0))}, "empty"),
        ({"train": DataLoader(TensorDataset(*blobs())), "batch_size": 4}, "own batch size"),
        ({"recipe": "magic"}, "no recipe `magic`.*plain"),
        ({"recipe": "source-awareness,tight=1"}, "no option `tight`.*tighten"),
        ({"recipe": "source-awareness"}, "style layer"),
        ({"outliers": blobs()[0]}, "does not use the outliers"),
        ({"recipe": "outlier-exposure", "outliers": blobs()[0].byte()}, "floats, not .* integers"),
        ({"model": "resnet18", "train": (torch.rand(4, 8, 8, 3), [0, 1, 0, 1])}, "channels first"),
        ({"epochs": 0}, "epochs must be"),
        ({"rate": float("nan")}, "rate must be"),
        ({"precision": "float16"}, "needs a GPU"),
        ({"augment": Augment(shift=1)}, "needs C×H×W images"),
        ({"model": "vgg"}, "no network `vgg`"),
        ({"model": "lenet5"}, "28×28"),
        ({"model": nn.Linear(5, 3).requires_grad_(False)}, "no weights to train"),
        ({"out": "absent/model.safetensors"}, "folder that exists"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(OodscopeError, match=message):
        oodscope.train(**{"model": nn.Linear(5, 3), "train": blobs()} | changes)
