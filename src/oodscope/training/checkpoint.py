"""The state of a run between two epochs, as one safetensors file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from oodscope import storage
from oodscope.errors import OodscopeError


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    run: storage.Json
    """What defines the run. Only the same run may resume from this file."""

    def save(self, epochs_done: int, learners: Sequence[tuple[nn.Module, torch.optim.Optimizer]], scaler: Any) -> None:
        tensors: storage.Tensors = {}
        for index, (module, optimiser) in enumerate(learners):
            tensors |= storage.nest(f"{index}.weights", module.state_dict())
            for parameter, state in optimiser.state_dict()["state"].items():
                tensors |= storage.nest(f"{index}.optimiser.{parameter}", state)
        content = {"run": self.run, "epochs_done": epochs_done, "scaler": scaler and scaler.state_dict()}
        storage.write_tensors(self.path, "checkpoint", content, tensors)

    def restore(self, learners: Sequence[tuple[nn.Module, torch.optim.Optimizer]], scaler: Any) -> int:
        """How many epochs are done: none, if there is no file."""
        if not self.path.exists():
            return 0
        with storage.reading_tensors(self.path, "checkpoint") as (content, tensors):
            run = json.loads(json.dumps(self.run))
            if changed := [name for name in run if content["run"].get(name) != run[name]]:
                raise OodscopeError(
                    f"{self.path} is from an unfinished run with other {', '.join(changed)}. Repeat that run to "
                    "finish it, or delete the file to start afresh."
                )
            for index, (module, optimiser) in enumerate(learners):
                module.load_state_dict(storage.unnest(f"{index}.weights", tensors))
                saved = optimiser.state_dict()
                for name, tensor in storage.unnest(f"{index}.optimiser", tensors).items():
                    parameter, _, part = name.partition(".")
                    saved["state"].setdefault(int(parameter), {})[part] = tensor
                optimiser.load_state_dict(saved)
                _match_layout(optimiser)
            if scaler is not None:
                scaler.load_state_dict(content["scaler"])
            return int(content["epochs_done"])


def _match_layout(optimiser: torch.optim.Optimizer) -> None:
    """A fused step walks a weight and its moments in memory order, and a file does not keep channels last."""
    for weight, state in optimiser.state.items():
        for name, values in state.items():
            if values.shape == weight.shape and name != "step":
                state[name] = torch.empty_like(weight).copy_(values)
