import copy
import threading

import numpy as np
import pytest
import torch
import torchvision
from synthetic import assert_same_findings
from torch import nn

import oodscope
from oodscope import Features, OodscopeError


class Ending(nn.Module):
    """A body and a head, joined by `finish(head, embedding)`."""

    def __init__(self, finish, outputs=3, bias=True):
        super().__init__()
        self.head, self.unused = nn.Linear(8, outputs, bias=bias), nn.Linear(8, outputs)
        self.body, self.finish = nn.Sequential(nn.Linear(5, 8), nn.Tanh()), finish

    def forward(self, inputs):
        return self.finish(self.head, self.body(inputs))


ENDINGS = {
    "plain": lambda head, f: head(f),
    "softmax": lambda head, f: head(f).softmax(dim=1),
    "log-softmax": lambda head, f: head(f).log_softmax(dim=1),
    "tuple": lambda head, f: (head(f), f),
    "dictionary": lambda head, f: {"logits": head(f), "hidden": f},
    "keyword": lambda head, f: head(input=f),
    "head run twice": lambda head, f: (head(f), head(2 * f))[0],
    "changed in place": lambda head, f: (head(f), f.zero_())[0],
    "squeezed": lambda head, f: head(f).squeeze(),
}


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("ending", ENDINGS)
def test_finds_the_embedding_and_the_logits(ending, bias):
    model, inputs = Ending(ENDINGS[ending], bias=bias), torch.randn(9, 5)
    found = oodscope.extract(model, inputs, batch_size=4)
    torch.testing.assert_close(found.embedding, model.body(inputs))
    torch.testing.assert_close(found.logits, model.head(model.body(inputs)))
    torch.testing.assert_close(found.head.logits(found.embedding), found.logits)


def test_a_temperature_is_folded_into_the_head():
    model, inputs = Ending(lambda head, f: head(f) / 2.5), torch.randn(9, 5)
    found = oodscope.extract(model, inputs)
    torch.testing.assert_close(found.head.logits(found.embedding), model(inputs))


@pytest.mark.parametrize("finish", [lambda head, f: head(f)[:, 0], lambda head, f: head(f).sigmoid()])
def test_one_output_is_two_classes(finish):
    model, inputs = Ending(finish, outputs=1), torch.randn(9, 5)
    chance = oodscope.extract(model, inputs).logits.softmax(dim=1)[:, 1]
    torch.testing.assert_close(chance, model.head(model.body(inputs))[:, 0].sigmoid())


@pytest.mark.parametrize("pool", [lambda t: t.mean(dim=1), lambda t: t[:, 0], lambda t: t[:, -1]])
def test_a_head_on_every_token(pool):
    model, inputs = Ending(lambda head, f: pool(head(f))), torch.randn(6, 8, 5)  # as many tokens as dimensions
    torch.testing.assert_close(oodscope.extract(model, inputs).embedding, pool(model.body(inputs)))


def test_a_convolutional_head():
    model = nn.Sequential(nn.Conv1d(2, 6, 3), nn.ReLU(), nn.Conv1d(6, 3, 1), nn.AdaptiveAvgPool1d(1))
    inputs = torch.randn(5, 2, 20)
    found, maps = oodscope.extract(model, inputs), model[:2](inputs)
    torch.testing.assert_close(found.embedding, maps.mean(dim=2))
    torch.testing.assert_close(found.style, torch.cat([maps.mean(2), (maps.var(2, correction=0) + 1e-6).sqrt()], 1))


def test_no_layer_is_taken_on_a_guess():
    model, inputs = Ending(lambda head, f: head(f) ** 3 + f[:, :3]), torch.randn(30, 5)
    with pytest.raises(OodscopeError, match=r"(?s)embedding_layer.*body\.1: Tanh \(8,\)"):
        oodscope.extract(model, inputs)
    found = oodscope.extract(model, inputs, embedding_layer="body")
    torch.testing.assert_close(found.embedding, model.body(inputs))
    assert found.head is None
    assert len(oodscope.fit(model, torch.randn(9, 5), inputs, "msp").check(inputs)) == 30
    with pytest.raises(OodscopeError, match="no layer `unused`"):
        oodscope.extract(model, inputs, embedding_layer="unused")


def small_vit():
    model = torchvision.models.VisionTransformer(32, 8, 2, 2, 24, 48, num_classes=5)
    nn.init.normal_(model.heads.head.weight)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("build", "head", "style"), [(torchvision.models.resnet18, "fc", 128), (small_vit, "heads", 48)]
)
def test_torchvision_models(build, head, style, dtype):
    model, inputs = build().to(dtype).eval(), torch.rand(2, 3, 32, 32)
    found = oodscope.extract(model, inputs)
    with torch.no_grad():
        assert torch.equal(found.logits, model(inputs.to(dtype)).float())
        setattr(model, head, nn.Identity())
        assert torch.equal(found.embedding, model(inputs.to(dtype)).float())
    assert found.style.shape == (2, style) and found.style.dtype == torch.float32


def test_a_compiled_or_parallel_model_is_unwrapped(model, digits):
    wrappers = nn.DataParallel(model), torch.compile(model, backend="eager")
    expected = oodscope.extract(model, digits["test"]).embedding
    for wrapped in wrappers:
        assert torch.equal(oodscope.extract(wrapped, digits["test"]).embedding, expected)


@pytest.mark.parametrize("detector", ["auto", "odin"])
@pytest.mark.parametrize("failing_call", [None, 0, 2])
def test_the_model_is_left_as_found(detector, failing_call):
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.BatchNorm1d(8), nn.Linear(8, 3))
    model[3].eval()
    model[0].weight.grad = torch.ones(8, 5)
    calls = iter(range(999))

    def fail(*_):
        if next(calls) == failing_call:
            raise KeyboardInterrupt

    model[2].register_forward_hook(fail)
    before = copy.deepcopy(model.state_dict())
    train, holdout = torch.randn(60, 5), torch.randn(40, 5)
    random_state = torch.get_rng_state()
    if failing_call is None:
        oodscope.fit(model, train, holdout, detector).check(train)
    else:
        with pytest.raises(KeyboardInterrupt):
            oodscope.fit(model, train, holdout, detector)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == [True, True, True, True, False, True]
    assert sum(len(module._forward_hooks) for module in model.modules()) == 1
    assert model[0].weight.grad.eq(1).all() and model[4].weight.grad is None
    assert torch.equal(torch.get_rng_state(), random_state)


def test_checking_takes_one_pass(guard, model, digits):
    rows = []
    model.register_forward_hook(lambda _, given, __: rows.append(len(given[0])))
    guard.check(digits["test"])
    assert sum(rows) == len(digits["test"][0])


def test_two_guards_share_a_model_across_threads(guard, model, digits):
    guards = [guard, oodscope.fit(model, digits["train"], digits["holdout"], "knn")] * 2
    inputs = digits["test"][0][:200].chunk(4)
    expected, found = [g.check(x, batch_size=2) for g, x in zip(guards, inputs, strict=True)], {}
    model.train()

    def work(index):
        found[index] = guards[index].check(inputs[index], batch_size=2)

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for index, thread in enumerate(threads):
        thread.join()
        assert_same_findings(found[index], expected[index])
    assert model.training


def test_features_survive_saving_and_stand_in_for_the_model(guard, model, digits, tmp_path):
    inputs, labels = digits["test"]
    features = oodscope.extract(model, (inputs, np.array(list("abcdef"))[labels]))
    features.save(tmp_path / "f.safetensors")
    loaded = Features.load(tmp_path / "f.safetensors")
    torch.testing.assert_close((loaded.matrices(), loaded.head), (features.matrices(), features.head), rtol=0, atol=0)
    assert loaded.classes == tuple("abcdef") and torch.equal(loaded.labels, labels)
    assert_same_findings(guard.check(tmp_path / "f.safetensors"), guard.check(inputs))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({}, "at least one"),
        ({"embedding": np.zeros((3, 4, 5))}, "Pool tokens"),
        ({"embedding": np.zeros((3, 4)), "labels": [0, 1]}, "one row per input"),
        ({"embedding": np.zeros((2, 4)), "labels": [0.5, 1]}, "fractions"),
        ({"embedding": np.zeros((2, 4)), "labels": ["a", None]}, "missing"),
        ({"embedding": np.zeros((2, 4)), "labels": np.eye(2)}, "argmax"),
        ({"embedding": np.zeros((2, 4)), "head": nn.Linear(5, 2)}, "does not fit"),
        ({"embedding": [["a"]]}, "numbers"),
    ],
)
def test_bad_features_are_refused(parts, message):
    with pytest.raises(OodscopeError, match=message):
        Features(**parts)


def test_logits_that_follow_the_embedding_in_a_tuple():
    model, inputs = Ending(lambda head, f: (f, head(f))), torch.randn(9, 5)
    torch.testing.assert_close(oodscope.extract(model, inputs).logits, model(inputs)[1])


def test_a_table_with_a_column_of_categories():
    class Tabular(Ending):
        def forward(self, rows):
            return super().forward(torch.cat([self.lookup(rows[:, 0].long()), rows[:, 1:]], dim=1))

    model = Tabular(ENDINGS["plain"])
    model.lookup, rows = nn.Embedding(3, 2), torch.cat([torch.randint(3, (400, 1)), torch.randn(400, 3)], dim=1)
    guard = oodscope.fit(model, unseen=rows)
    assert (guard.check(rows + torch.tensor([0, 5, 5, 5])).shift_p_value <= 0.05).mean() > 0.9
    with pytest.raises(OodscopeError, match="model failed"):
        guard.check(rows + 9)


def test_any_module_takes_dictionary_batches():
    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(50, 8), nn.Linear(8, 3)

        def forward(self, input_ids, attention_mask):
            weights = attention_mask / attention_mask.sum(dim=1, keepdim=True)
            return self.head((self.words(input_ids) * weights[:, :, None]).sum(dim=1))

    model, mask = Bag(), (torch.arange(40) < torch.randint(1, 41, (30, 1))).long()
    batch = {"input_ids": torch.randint(50, (30, 40)), "attention_mask": mask}
    found = oodscope.extract(model, batch)
    torch.testing.assert_close(found.logits, model(**batch))
    torch.testing.assert_close(found.style[:, :8], found.embedding)  # both are the mean over real tokens
