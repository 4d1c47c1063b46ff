"""Working together with the other processes that `torchrun` or `accelerate launch` started."""

import atexit
import io
import os
import pickle
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, distributed

from oodscope.errors import OodscopeError

Part = TypeVar("Part")
Value = TypeVar("Value")
PATIENCE = timedelta(days=1)  # for a process with a far larger shard; one that has ended is noticed at once


@dataclass
class Team:
    """The processes of one job, which must all call the same methods in the same order. By default, one alone."""

    rank: int = 0
    size: int = 1
    _group: Any = None

    @classmethod
    def launched(cls) -> Self:
        """Those of `torch.distributed`, which is started if a launcher's variables say that there are several."""
        if not (distributed.is_available() and distributed.is_initialized()):
            if not is_launched():
                return cls()
            use_own_gpu()
            try:
                distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
            except (ValueError, RuntimeError) as error:
                raise OodscopeError(
                    f"RANK and WORLD_SIZE say that this is one process of a job, but it cannot join: {error}\n"
                    "Start it with torchrun or accelerate launch, or set WORLD_SIZE=1 to run it alone."
                ) from error
            atexit.register(_disband)
        # A group of its own carries bytes on the CPU, and can be closed without harm to the caller's.
        group = distributed.new_group(backend="gloo", timeout=PATIENCE)
        return cls(distributed.get_rank(), distributed.get_world_size(), group)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        """Closing the group tells the others of a failure here, even if the caller catches it and lives on."""
        if self._group is not None:
            if failure is None:
                self.wait()
            distributed.destroy_process_group(self._group)
            self._group = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def wait(self) -> None:
        self.gather(None)

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, by rank."""
        return [self.broadcast(value, rank) for rank in range(self.size)]

    def broadcast(self, value: Value, rank: int = 0) -> Value:
        """The value of one process, in all."""
        if self.size == 1:
            return value
        parcel = [_packed(value) if rank == self.rank else b""]
        with _connected():
            distributed.broadcast_object_list(parcel, rank, self._group)
        return value if rank == self.rank else pickle.loads(parcel[0])

    def of_others(self, value: Value) -> Iterator[Value]:
        """The leader gets the others' values, one at a time to spare its memory; they get nothing."""
        if not self.leads:
            parcel = [_packed(value)]
            with _connected():
                distributed.send_object_list(parcel, 0, self._group)
            return
        for rank in range(1, self.size):
            parcel = [b""]
            with _connected():
                distributed.recv_object_list(parcel, rank, self._group)
            yield pickle.loads(parcel.pop())

    def in_turn(self, own: Iterable[Value]) -> Iterator[Value]:
        """The leader gets every process's first value, then every second one, and so on, as it asks for them.
        For the others this returns, with nothing, once they have handed over their last."""
        turns = self._turns(iter(own))
        return turns if self.leads else iter([*turns])

    def _turns(self, remaining: Iterator[Value]) -> Iterator[Value]:
        while True:
            value = next(remaining, None)
            values = [each for each in (value, *self.of_others(value)) if each is not None]
            if not self.broadcast(bool(values)):
                return
            yield from values if self.leads else ()

    def divided(
        self, work: Callable[[dict[str, Part]], Mapping[str, Value]], parts: Mapping[str, Part]
    ) -> dict[str, Value]:
        """What `work` gives for all the named `parts`, of which each process does some."""
        own = dict(list(parts.items())[self.rank :: self.size])
        return {name: result for results in self.gather(work(own)) for name, result in results.items()}

    def require_same(self, value: object, complaint: str) -> None:
        first, *others = self.gather(value)
        if any(other != first for other in others):
            raise OodscopeError(complaint)


def is_launched() -> bool:
    """Whether a launcher started this process as one of several."""
    return "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def use_own_gpu() -> None:
    """Make `cuda` mean the GPU that the launcher intends for this process."""
    if "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def _disband() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        traceback.clear_frames(error.__traceback__)  # they would keep the group open, and yet others waiting
        raise OodscopeError(
            "Another process of this job failed or was killed, so the work is incomplete. Mend what that process "
            "reports, and run the job again."
        ) from error


def _packed(value: object) -> bytes:
    """Pickled, as `torch.distributed` sends any object between the processes of a job."""
    file = io.BytesIO()
    _Packer(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


class _Packer(pickle.Pickler):
    """A tensor would take along all the memory that it is a view of, and land on the sender's GPU."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        flat = torch.empty(value.numel(), dtype=value.dtype)
        flat.view(value.shape).copy_(value.detach())
        return _unpacked, (flat.view(torch.uint8).numpy(), value.dtype, value.shape, value.device.type)


def _unpacked(content: Any, dtype: torch.dtype, shape: torch.Size, device: str) -> Tensor:
    values = torch.from_numpy(content).view(dtype) if len(content) else torch.empty(0, dtype=dtype)
    return values.reshape(shape).to(device)
