"""A guard beside other threads, compiled code and inference mode."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from synthetic import assert_same_findings
from torch import nn

import oodscope
from oodscope.models.borrowing import lock_of

PATIENCE = 30  # seconds; reached only if a test fails


class Gate(nn.Module):
    """Holds the threads of a pool in the middle of a pass, so that the test decides how they interleave."""

    def __init__(self):
        super().__init__()
        self.reached, self.opened = threading.Event(), threading.Event()

    def forward(self, rows):
        if threading.current_thread() is not threading.main_thread():
            self.reached.set()
            assert self.opened.wait(PATIENCE)
        return rows


def perceptron(*middle):
    return nn.Sequential(nn.Linear(5, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


@pytest.fixture
def rows():
    return torch.randn(200, 5)


def test_the_owner_keeps_its_dropout_while_another_thread_checks(rows):
    model = perceptron(gate := Gate(), nn.Dropout(1.0)).train()
    guard = oodscope.fit(model, unseen=rows)
    expected = guard.check(rows)
    with ThreadPoolExecutor() as pool:
        checking = pool.submit(guard.check, rows)
        assert gate.reached.wait(PATIENCE)
        meanwhile, free = model(rows + 1), lock_of(model).acquire(blocking=False)
        gate.opened.set()
    assert not free  # another check would wait its turn
    assert torch.equal(meanwhile, model[-1].bias.expand(200, 3))
    assert_same_findings(checking.result(), expected)
    assert expected.softmax.std() > 0.01


def test_the_owners_pass_survives_the_end_of_a_check(rows):
    """Torch lists a layer's hooks, and only later asks how to call each. The guard's goes in between."""
    model, gate, owner = perceptron().eval(), Gate(), []
    guard = oodscope.fit(model, unseen=rows)
    with ThreadPoolExecutor() as pool:

        def start_owner(*_):
            if not owner and threading.current_thread() is threading.main_thread():
                owner.append(pool.submit(model, rows))
                assert gate.reached.wait(PATIENCE)

        model[1].register_forward_hook(start_owner)
        model[2].register_forward_hook(lambda _, __, output: gate(output))
        guard.check(rows)
        gate.opened.set()
    assert torch.equal(owner[0].result(), model(rows))


def test_threads_keep_their_own_modes_and_rows(guard, digits):
    parts = digits["novel"][0][:80].chunk(4)
    modes = torch.no_grad(), torch.enable_grad(), torch.inference_mode(), torch.autocast("cpu")

    def work(inputs, mode):
        with mode:
            return guard.check(inputs, batch_size=1)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, parts, modes))
    for found, inputs, mode in zip(together, parts, modes, strict=True):
        assert_same_findings(found, work(inputs, mode))


@pytest.mark.parametrize("side_road", ["list", "closure", "hook"])
def test_a_model_that_cannot_have_a_twin_is_still_evaluated(side_road, rows):
    class Tangled(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8)), nn.Linear(8, 3)
            if side_road == "hook":
                self.body.register_forward_hook(lambda _, __, output: setattr(self, "kept", output))
            else:
                self.steps = [self.body if side_road == "list" else lambda rows: self.body(rows)]

        def forward(self, rows):
            hidden = getattr(self, "steps", [self.body])[0](rows)
            return self.head(self.kept if side_road == "hook" else hidden)

    model = Tangled().train()
    found = oodscope.extract(model, rows)
    assert model.body[1].training and model.body[1].num_batches_tracked == 0
    torch.testing.assert_close(found.logits, model.eval()(rows))


@pytest.mark.parametrize("how", ["wrapped", "in place", "a part", "its forward"])
def test_a_compiled_model_is_guarded_and_stays_compiled(how, rows):
    class Outer(nn.Sequential):
        def forward(self, rows):
            return self[0](rows)

    def backend(graph, _):
        return lambda *given: runs.append(1) or graph(*given)

    torch.compiler.reset()
    model, runs = Outer(perceptron()).eval(), []
    expected = oodscope.fit(model, unseen=rows).check(rows)
    if how == "wrapped":
        model = torch.compile(model, backend=backend)
    elif how == "in place":
        model.compile(backend=backend)
    elif how == "a part":
        model[0] = torch.compile(model[0], backend=backend)
    else:
        model.forward = torch.compile(model.forward, backend=backend)
    model(rows)
    assert_same_findings(oodscope.fit(model, unseen=rows).check(rows), expected)
    model(rows)
    assert len(runs) == 2


def test_compiled_code_may_call_the_guard(guard, digits):
    inputs, graphs = digits["novel"][0][:20], []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def serve(doubled):
        halved = doubled / 2
        return guard.check(halved), next(guard.stream(halved))[1]

    for found in serve(inputs * 2):
        assert_same_findings(found, guard.check(inputs))
    assert len(graphs) == 1  # the caller's own, and nothing of the guard


@pytest.mark.parametrize("detector", ["auto", "odin"])
def test_inference_mode_may_differ_between_fitting_and_checking(detector, model, digits):
    guards = [oodscope.fit(model, digits["train"], digits["holdout"], detector)]
    expected = guards[0].check(digits["test"])
    with torch.inference_mode():
        guards.append(oodscope.fit(model, digits["train"], digits["holdout"], detector))
        found = [guard.check(digits["test"][0].clone()) for guard in guards]
    for each in (*found, guards[1].check(digits["test"])):
        assert_same_findings(each, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_check_waits_for_the_gpu_once_before_the_pass_and_once_after(model, digits):
    guard, inputs = oodscope.fit(model.cuda(), digits["train"], digits["holdout"]), digits["novel"][0].cuda()
    guard.check(inputs)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as waits:
            guard.check(inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 2, [f"{each.filename}:{each.lineno}" for each in waits]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_added_classes_and_invalid_rows_on_a_gpu(guard, model, digits):
    images, labels = digits["novel"]
    guard.add_class("seven", images[labels == 7][:60])
    inputs = images[300:].clone()
    inputs[0], inputs[1] = torch.nan, 3e38
    expected = guard.check(inputs)
    model.cuda()
    found = guard.check(inputs.cuda())
    assert found.reason.tolist() == expected.reason.tolist() and "seven" in found.label
    assert (found.verdict == expected.verdict).mean() > 0.97 and (found.label == expected.label).mean() > 0.97
