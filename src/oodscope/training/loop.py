"""The one training loop. Each epoch is seeded by its number, so a resumed run ends where an unbroken one would."""

import inspect
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from oodscope import progress
from oodscope.errors import OodscopeError
from oodscope.models.fingerprint import weights_hash
from oodscope.models.pretrained.base import Pretrained
from oodscope.training.checkpoint import Checkpoint
from oodscope.training.hardware import accelerated, own_randomness, reseed
from oodscope.training.objective import Objective, Step, Training
from oodscope.training.rows import Portion
from oodscope.training.student import Student

WATCH_EVERY = 32  # steps between looks at the loss, each of which waits for a GPU
RUNAWAY = 1000  # times the first loss


class _DivergenceError(OodscopeError):
    pass


def run(training: Training, objectives: Sequence[Objective], checkpoint: Path | None = None) -> None:
    """Train the model in place and leave it in evaluation mode. After an error, it has its old weights.

    With a `checkpoint`, the state is saved there after each epoch but the last, and a saved state is resumed.
    """
    model, settings = training.extractor.model, training.settings
    with accelerated(settings.precision, training.extractor.device) as accelerator, own_randomness(settings.seed):
        if accelerator.num_processes > 1:
            model.to(accelerator.device)
        saved = None
        if checkpoint is not None:
            saved = Checkpoint(checkpoint, _identity(training, objectives, accelerator.num_processes))
        quiet = nullcontext() if accelerator.is_main_process else progress.shown(False)
        with _undone_on_error(model), _in_float32(model), quiet:
            for objective in objectives:
                objective.begin(training)
            try:
                _Loop(training, objectives, accelerator).run(saved)
            except _DivergenceError:
                if checkpoint is not None:  # resuming would only diverge again
                    checkpoint.unlink(missing_ok=True)
                raise
        for objective in objectives if accelerator.is_main_process else ():
            objective.end(training)


class _Loop:
    def __init__(self, training: Training, objectives: Sequence[Objective], accelerator: Any) -> None:
        self.training, self.objectives, self.accelerator = training, objectives, accelerator
        settings, self.device = training.settings, training.extractor.device
        training.modules.to(self.device)
        student = Student(training, objectives)
        self.weights = [each for each in student.parameters() if each.requires_grad]
        if not self.weights:
            raise OodscopeError("The model has no weights to train. Set requires_grad on some of its parameters.")
        if any(getattr(module, "sparse", False) is True for module in student.modules()):
            raise OodscopeError("The optimisers need dense gradients. Build the model's embeddings with sparse=False.")
        self.rate = settings.peak_rate(isinstance(training.extractor.adapter, Pretrained))
        optimiser = settings.optimiser_for(self.weights, self.rate)
        self.learners = [(student, optimiser), *training.side_learners]
        self.student = accelerator.prepare(student)
        # Accelerate's wrapper searches the import path at every step, and is needed only to scale a float16 loss.
        self.optimiser = optimiser if accelerator.scaler is None else accelerator.prepare(optimiser)
        self.batch_size = settings.rows_per_step(training.data.count)
        self.steps = training.data.steps(self.batch_size)
        self.first_loss = self.recent_loss = math.nan
        if accelerator.num_processes > 1:
            self._share_out()

    def run(self, checkpoint: Checkpoint | None) -> None:
        epochs, count = self.training.settings.epochs, self.training.data.count
        done = 0 if checkpoint is None else checkpoint.restore(self.learners, self.accelerator.scaler)
        if checkpoint is not None and done:
            progress.say(f"Resuming after epoch {done} from {checkpoint.path}")
        self.student.train()
        for module in self.student.modules():
            own = list(module.parameters(recurse=False))
            if hasattr(module, "running_mean") and own and not any(each.requires_grad for each in own):
                module.eval()  # a frozen batch normalisation keeps its statistics too
        with progress.bar("Training", epochs * count, done * count) as advance, torch.enable_grad():
            for epoch in range(done, epochs):
                losses: list[Tensor] = []
                for index, portion in enumerate(self._portions(epoch)):
                    losses.append(self._step(portion, epoch * self.steps + index, epochs * self.steps))
                    if len(losses) == WATCH_EVERY or math.isnan(self.first_loss):
                        self._watch(losses, epoch)
                    advance(portion.whole, self._note(epoch))
                self._watch(losses, epoch)
                advance(0, self._note(epoch))
                if not all(weight.isfinite().all() for weight in self.weights):
                    raise self._diverged("some weights are NaN or infinite", epoch)
                if checkpoint is not None and epoch + 1 < epochs and self.accelerator.is_main_process:
                    checkpoint.save(epoch + 1, self.learners, self.accelerator.scaler)
        self.optimiser.zero_grad()

    def _note(self, epoch: int) -> str:
        return f"epoch {epoch + 1} of {self.training.settings.epochs}, loss {self.recent_loss:.3g}"

    def _portions(self, epoch: int) -> Iterator[Portion]:
        seed, rank = self.training.settings.seed, self.accelerator.process_index
        portions = self.training.data.epoch(self.batch_size, reseed(seed, epoch), rank, self.accelerator.num_processes)
        first = list(islice(portions, 1))  # a loader draws its order now, which must be the same in every process
        reseed(seed, epoch, rank)
        return chain(first, portions)

    def _step(self, portion: Portion, index: int, total: int) -> Tensor:
        training = self.training
        labels = torch.from_numpy(training.classes.encode(portion.labels, "training data")).to(self.device)
        step = Step(training.augmented(portion.inputs), labels, index / total)
        extra_inputs = [objective.extra_inputs(step) for objective in self.objectives]
        self.optimiser.zero_grad()
        loss: Tensor = self.student(step, extra_inputs)
        share = len(labels) * self.accelerator.num_processes / portion.whole  # the processes' parts may be uneven
        self.accelerator.backward(loss if share == 1 else loss * share)
        for group in self.optimiser.param_groups:
            group["lr"] = self.rate * training.settings.share_of_rate(min(index, total - 1), total)
        self.optimiser.step()
        return loss.detach()

    def _watch(self, losses: list[Tensor], epoch: int) -> None:
        """Take the losses since the last look. Every process sees their mean, so all stop together."""
        if not losses:
            return
        self.recent_loss = float(self.accelerator.reduce(torch.stack(losses).mean(), "mean"))
        losses.clear()
        if math.isnan(self.first_loss):
            self.first_loss = self.recent_loss
        if not self.recent_loss <= RUNAWAY * max(10, self.first_loss) or math.isinf(self.recent_loss):
            raise self._diverged(f"the loss is {self.recent_loss:.3g}, from {self.first_loss:.3g}", epoch)

    def _diverged(self, sign: str, epoch: int) -> OodscopeError:
        return _DivergenceError(
            f"Training diverged in epoch {epoch + 1}: {sign}. Lower the learning rate from {self.rate:g} "
            "(rate= or --rate), or normalise the inputs."
        )

    def _share_out(self) -> None:
        processes = self.accelerator.num_processes
        if self.training.data.count // self.steps < processes:
            raise OodscopeError(f"A batch has fewer rows than there are processes ({processes}). Raise the batch size.")
        for _, optimiser in self.training.side_learners:
            optimiser.register_step_pre_hook(partial(_average_gradients, self.accelerator))


def _average_gradients(accelerator: Any, optimiser: torch.optim.Optimizer, *_: object) -> None:
    for weight in (weight for group in optimiser.param_groups for weight in group["params"]):
        if weight.grad is not None:
            weight.grad.copy_(accelerator.reduce(weight.grad, "mean"))


@contextmanager
def _undone_on_error(model: nn.Module) -> Iterator[None]:
    before = {name: values.to("cpu", copy=True) for name, values in model.state_dict().items()}
    try:
        yield
    except Exception:
        model.load_state_dict(before)
        raise
    finally:
        model.eval()


@contextmanager
def _in_float32(model: nn.Module) -> Iterator[None]:
    """Most steps are smaller than the rounding of a half-precision weight, so those are widened meanwhile."""
    halves = (torch.float16, torch.bfloat16)
    narrow = [(each, each.dtype) for each in chain(model.parameters(), model.buffers()) if each.dtype in halves]
    for tensor, _ in narrow:
        tensor.data = tensor.data.float()
    try:
        yield
    finally:
        for tensor, dtype in narrow:
            tensor.grad, tensor.data = None, tensor.data.to(dtype)


def _identity(training: Training, objectives: Sequence[Objective], processes: int) -> dict[str, Any]:
    steps = (training.augment, training.extractor.adapter.preprocess)
    return asdict(training.settings) | {
        "recipes": [repr(objective) for objective in objectives],
        "layers": [[name, *values.shape] for name, values in training.extractor.model.state_dict().items()],
        "data": training.data.fingerprint(),
        "outliers": training.outliers and training.outliers.fingerprint(),
        "teacher": training.teacher and weights_hash(training.teacher.extractor.model),
        "classes": training.classes.names,
        "augmentation or preprocessing": [_described(step) for step in steps],
        "processes": processes,
    }


def _described(step: object) -> str:
    """A function's usual text holds its address, which differs between runs, and nothing of what it does."""
    text = re.sub(r" at 0x\w+", "", repr(step))
    with suppress(OSError, TypeError):  # which say that it is no function, or has no source
        text += inspect.getsource(step)  # type: ignore[arg-type]
    return text
