"""The recipes with soft targets, outliers, a teacher or a GAN."""

import copy
import math

import numpy as np
import pytest
import torch
from command import run
from PIL import Image
from synthetic import tickets
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import oodscope
from oodscope import OodscopeError
from oodscope.metrics.ranking import evaluate_scores
from oodscope.models.adversaries import Discriminator, Generator
from oodscope.models.networks import demo_network
from oodscope.models.saved import TrainedModel
from oodscope.recipes import RECIPES
from oodscope.recipes.joint_gan import JointGan
from oodscope.training import loop

OURS = [
    "label-smoothing",
    "distillation",
    "outlier-exposure",
    "confidence-loss",
    "energy-margin",
    "outlier-distillation",
    "joint-gan",
]
ROWS = 48
LABELS = torch.arange(ROWS) % 3
INPUTS = 3 * torch.eye(5)[LABELS] + torch.randn(ROWS, 5, generator=torch.Generator().manual_seed(0)) / 2
OUTLIERS = 2 * torch.randn(ROWS, 5, generator=torch.Generator().manual_seed(1))
DATA, NAMES = (INPUTS, LABELS), ("ant", "bee", "cow")


def expert(order=(0, 1, 2)):
    """Right about `DATA`, with its outputs in that order."""
    model = nn.Linear(5, 3)
    model.load_state_dict({"weight": torch.eye(5)[list(order)], "bias": torch.zeros(3)})
    return model


def needed(recipe, teacher, outliers):
    return {name: {"teacher": teacher, "outliers": outliers}[name] for name in RECIPES[recipe].takes}


def weights(model):
    return torch.cat([values.flatten().float() for values in model.state_dict().values()])


def student(recipe, data=DATA, **options):
    torch.manual_seed(0)
    return weights(oodscope.train(nn.Linear(5, 3), data, recipe, 2, **options))


def towards_uniform(logits):
    return (logits.logsumexp(1) - logits.mean(1)).mean()


def hinges(z, o):
    return (-z.logsumexp(1) + 3).relu().square().mean() + (-1 + o.logsumexp(1)).relu().square().mean()


FORMULAS = {
    "label-smoothing,alpha=0.2": lambda z, o, t: cross_entropy(z, LABELS, label_smoothing=0.2),
    "distillation": lambda z, o, t: cross_entropy(z, 0.1 * torch.eye(3)[LABELS] + 0.9 * t.softmax(1)),
    "distillation,alpha=0.5,temperature=4": lambda z, o, t: (
        cross_entropy(z, LABELS) / 2 + 8 * cross_entropy(z / 4, (t / 4).softmax(1))
    ),
    "outlier-exposure": lambda z, o, t: cross_entropy(z, LABELS) + 0.5 * towards_uniform(o),
    "confidence-loss": lambda z, o, t: cross_entropy(z, LABELS) - o.log_softmax(1).mean() - math.log(3),
    "energy-margin,inside=-3,outside=-1": lambda z, o, t: cross_entropy(z, LABELS) + 0.1 * hinges(z, o),
    "label-smoothing confidence-loss,weight=2": lambda z, o, t: (
        cross_entropy(z, LABELS, label_smoothing=0.1) + 2 * towards_uniform(o)
    ),
}


@pytest.mark.parametrize("recipes", FORMULAS)
def test_a_step_follows_the_gradient_of_the_published_loss(recipes):
    model, teacher = nn.Linear(5, 3), expert()
    start = copy.deepcopy(model).double()
    FORMULAS[recipes](start(INPUTS.double()), start(OUTLIERS.double()), teacher(INPUTS).detach().double()).backward()
    given = needed(recipes.split()[-1].split(",")[0], teacher, OUTLIERS)
    settings = {"optimiser": "sgd", "rate": 0.1, "weight_decay": 0, "batch_size": ROWS}
    oodscope.train(model, DATA, recipes.split(), 1, **given, **settings)
    for after, before in zip(model.parameters(), start.parameters(), strict=True):
        expected = before - 0.1 * 1.9 * before.grad  # Nesterov's first step
        torch.testing.assert_close(after.double(), expected, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("recipe", ["outlier-exposure", "energy-margin"])
def test_default_options_teach_a_model_to_reject_other_digits(recipe, model, digits):
    def auroc():
        known, novel = (-model(inputs).logsumexp(1).detach() for inputs in (digits["test"][0], unseen))
        return evaluate_scores(known, novel).auroc

    outliers, unseen = digits["novel"][0].tensor_split(2)
    before = auroc()
    oodscope.train(model, digits["train"], recipe, 4, outliers=outliers)
    assert 1 - auroc() < (1 - before) / 2
    assert (model(digits["test"][0]).argmax(1) == digits["test"][1]).float().mean() > 0.95


def test_outlier_distillation_is_exposure_and_then_distillation():
    exposed = oodscope.train(expert(), DATA, "outlier-exposure", 1, outliers=OUTLIERS, rate=4e-4)
    whole = student("outlier-distillation", teacher=expert(), outliers=OUTLIERS)
    assert torch.equal(whole, student("distillation", teacher=exposed))
    assert not torch.equal(whole, student("distillation", teacher=expert()))


@pytest.mark.parametrize("recipe", ["distillation", "outlier-distillation"])
def test_the_teacher_is_left_as_found(recipe):
    teacher = nn.Sequential(nn.BatchNorm1d(5), nn.Dropout(), expert()).train()
    teacher[2].requires_grad_(False)
    before = weights(teacher)
    student(recipe, **needed(recipe, teacher, OUTLIERS))
    assert torch.equal(weights(teacher), before) and all(module.training for module in teacher.modules())
    assert [(each.requires_grad, each.grad) for each in teacher.parameters()] == [(True, None)] * 2 + [
        (False, None)
    ] * 2


def test_a_model_can_be_its_own_teacher():
    model = expert()
    oodscope.train(model, DATA, "distillation", 2, teacher=model)
    assert torch.equal(weights(model), weights(oodscope.train(expert(), DATA, "distillation", 2, teacher=expert())))


@pytest.mark.parametrize("recipe", ["distillation", "outlier-distillation"])
def test_a_teachers_classes_are_matched_by_name(recipe):
    named = INPUTS, np.array(NAMES)[LABELS]
    teachers = expert(), TrainedModel(expert((2, 0, 1)), ("Cow", "Ant", "Bee"), (5,))
    torch.testing.assert_close(*(student(recipe, named, **needed(recipe, each, OUTLIERS)) for each in teachers))


def test_a_teacher_takes_its_own_preprocessing_or_else_the_students():
    def taught_by(teacher):
        return student("distillation", teacher=teacher, preprocess=oodscope.Normalize(0, 4))

    bare = taught_by(expert())
    assert torch.equal(bare, taught_by(TrainedModel(expert(), NAMES, (5,), oodscope.Normalize(0, 4))))
    assert not torch.equal(bare, taught_by(TrainedModel(expert(), NAMES, (5,))))


class Probabilities(nn.Linear):
    def forward(self, rows):
        scores = super().forward(rows).square() + 1
        return scores / scores.sum(1, keepdim=True)


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("outlier-exposure", {}, "`outlier-exposure` recipe needs .* outliers= or --outliers"),
        ("confidence-loss", {}, "needs .* outliers="),
        ("energy-margin", {}, "needs .* outliers="),
        ("distillation", {}, "needs .* same classes, as teacher= or --teacher"),
        ("outlier-distillation", {}, "needs .* outliers=.* teacher="),
        ("outlier-distillation", {"teacher": expert()}, r"needs .* --outliers\.$"),
        ("distillation", {"teacher": nn.Linear(5, 4)}, "teacher has 4 classes, but the student has 3"),
        ("distillation", {"teacher": expert((1, 2, 0))}, "teacher's answers do not match the labels.* in this order"),
        ("distillation", {"teacher": expert((1, 0, 2))}, "teacher's answers do not match the labels"),
        ("distillation", {"teacher": nn.Linear(7, 3)}, "teacher cannot be run on the training inputs"),
        ("distillation", {"teacher": "absent.safetensors"}, "teacher .* no model file"),
        (
            "distillation",
            {"teacher": TrainedModel(expert(), ("ant", "bee", "dog"), (5,)), "classes": NAMES},
            "teacher's classes are ant, bee, dog, but the student's are ant, bee, cow",
        ),
        ("outlier-exposure", {"outliers": torch.ones(9, 4)}, "outliers .*shape"),
        ("label-smoothing,alpha=1", {}, "alpha must be"),
        ("distillation,temperature=0", {}, "temperature must be"),
        ("outlier-distillation,weight=-1", {}, "weight must be"),
        ("energy-margin,inside=-5,outside=-20", {}, "must be below outside"),
        ("energy-margin", {"outliers": OUTLIERS, "model": Probabilities(5, 3)}, "return its logits"),
        ("joint-gan,picture=samples.pdf", {}, r"Name a \.png or \.svg file"),
        ("joint-gan,picture=absent/samples.png", {}, "folder that exists"),
    ],
)
def test_what_a_recipe_lacks_is_named(recipe, options, message):
    with pytest.raises(OodscopeError, match=message):
        oodscope.train(**{"model": nn.Linear(5, 3), "train": DATA, "recipe": recipe} | options)


@pytest.mark.parametrize("recipes", [["distillation", "energy-margin", "joint-gan,width=2"], ["outlier-distillation"]])
def test_a_resumed_run_ends_with_the_same_weights(recipes, model, digits, tmp_path, monkeypatch):
    def train(network, teacher=model):
        data = DataLoader(TensorDataset(*(part[:60] for part in digits["train"])), 30, shuffle=True)
        given = {"teacher": teacher, "outliers": digits["novel"][0], "augment": oodscope.Augment(1)}
        return weights(oodscope.train(network, data, recipes, 3, out=tmp_path / "model.safetensors", **given))

    def save_and_stop(self, *state, save=loop.Checkpoint.save):
        save(self, *state)
        raise KeyboardInterrupt

    start = demo_network()
    unbroken = train(copy.deepcopy(start))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Checkpoint, "save", save_and_stop)
        train(start)
    other = copy.deepcopy(model)
    other.head.bias.data += 1
    with pytest.raises(OodscopeError, match="unfinished run with other teacher"):
        train(demo_network(), other)
    assert torch.equal(train(demo_network()), unbroken)


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28), (5, 9, 70), (2, 3, 3), (12, 20), (1,), (7,)])
def test_the_gan_fits_inputs_of_any_shape_and_range(shape, tmp_path):
    inputs = 100 + 30 * torch.rand(12, *shape)
    made = Generator(inputs, 2)(3)
    assert made.shape == (3, *shape) and made.min() >= 100 and made.max() <= 130
    assert Discriminator(inputs, 2)(made).shape == (3,)
    if shape in ((5, 9, 70), (12, 20), (1,)):
        model = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 3))
        recipe = JointGan(width=2, picture=tmp_path / "samples.png")
        oodscope.train(model, (inputs, LABELS[:12]), recipe, 1, preprocess=oodscope.Normalize(115, 9))
        assert Image.open(tmp_path / "samples.png").format == "PNG"


def test_generated_points_lie_near_the_data_and_leave_the_model_undecided():
    class Watched(JointGan):
        def end(self, training):
            with torch.no_grad():
                made.append(self._generator(300))

    labels, made = torch.arange(256) % 2, []
    points = 50 + torch.randn(256, 2) + 6 * labels[:, None] * torch.tensor([1.0, 0.0])
    frozen = nn.Linear(2, 2)  # undecided where the first coordinate is 53
    frozen.load_state_dict({"weight": torch.tensor([[-1.0, 0], [1, 0]]), "bias": torch.tensor([53.0, -53])})
    for weight in (0, 3):
        recipe = Watched(weight=weight, width=8, rate=5e-4)
        oodscope.train(copy.deepcopy(frozen), (points, labels), recipe, 40, rate=1e-9, batch_size=64)
    free, pulled = ((each[:, 0] - 53).abs().median() for each in made)
    assert 1.5 < free < 4.5 and pulled < 0.75
    assert all((each[:, 1] - 50).abs().median() < 2 for each in made)


def test_text_models_take_outliers_and_a_teacher_but_no_gan(tmp_path):
    transformers = pytest.importorskip("transformers")
    rows, outliers = tickets("billing", "delivery")[:32], [text for text, _ in tickets("weather")[:16]]
    words = sorted({word for text in [*dict(rows), *outliers] for word in text.lower().split()})
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    sizes = {"vocab_size": len(vocabulary), "hidden_size": 16, "intermediate_size": 16}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1}

    def train(recipe, epochs, **given):
        model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
        tokenizer = transformers.BertTokenizer(vocabulary)
        oodscope.train(model, rows, recipe, epochs, preprocess=tokenizer, rate=0.01, **given)
        known, novel = (tokenizer(texts, padding=True, return_tensors="pt") for texts in (list(dict(rows)), outliers))
        return model, *(model(**each).logits.softmax(1).amax(1).mean() for each in (known, novel))

    teacher, known, novel = train("outlier-exposure", 20, outliers=outliers)
    assert known > 0.9 and novel < 0.65
    assert train(["outlier-distillation,exposure_epochs=1"], 20, teacher=teacher, outliers=outliers)[1] > 0.8
    with pytest.raises(OodscopeError, match=r"For texts.*`confidence-loss` with outliers"):
        train("joint-gan", 1)


@pytest.mark.parametrize("recipe", OURS)
def test_each_recipe_runs_from_the_command_line(recipe, model, digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("train.npz", images=digits["train"][0][:64], labels=digits["train"][1][:64])
    np.savez("outliers.npz", images=digits["novel"][0][:64], labels=digits["novel"][1][:64])
    torch.save(model.state_dict(), "teacher.pt")
    own = "oodscope.models.networks:demo_network"
    given = needed(recipe, ["--teacher", own, "--teacher-weights", "teacher.pt"], ["--outliers", "outliers.npz"])
    words = ["train", "train.npz", "--model", own, "--epochs", 1, "--out"]
    result = run(*words, "taught.safetensors", "--recipe", recipe, *(word for each in given.values() for word in each))
    assert (result.status, run(*words, "plain.safetensors").status) == (0, 0), result.err
    taught, plain = (oodscope.load_model(f"{name}.safetensors", demo_network()) for name in ("taught", "plain"))
    assert not torch.equal(weights(taught), weights(plain))
    if given:
        result = run(*words, "none.safetensors", "--recipe", recipe)
        assert result.status != 0 and all(f"--{name}" in result.err for name in given)
