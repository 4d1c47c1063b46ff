"""A trained model with what it takes to use it, and its file."""

from dataclasses import asdict

import torch
from torch import Tensor, nn

from oodscope import storage
from oodscope.data.batches import Columns
from oodscope.errors import OodscopeError
from oodscope.models.adapter import Adapter, Preprocess
from oodscope.models.borrowing import unwrap
from oodscope.models.learned import learned_with, set_learned
from oodscope.models.networks import Network, network
from oodscope.models.normalize import Normalize
from oodscope.models.pretrained.loading import comes_from, recognise
from oodscope.soundness import is_of, require


class TrainedModel(nn.Module):
    """A network behind its own preprocessing, so that it takes raw inputs, with the names of its outputs."""

    def __init__(
        self,
        network: nn.Module,
        classes: tuple[str, ...],
        input_shape: tuple[int, ...],
        preprocess: Preprocess | None = None,
        architecture: Network | None = None,
        columns: Columns | None = None,
    ) -> None:
        """`input_shape` is after preprocessing, and empty for texts and the like. `architecture` is None for a
        user's own network, whose code a file never holds."""
        super().__init__()
        self.network, self.classes, self.input_shape = network, classes, input_shape
        self.preprocess, self.architecture, self.columns = preprocess, architecture, columns

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.network(inputs if self.preprocess is None else self.preprocess(inputs))
        return logits

    def adapter(self, preprocess: Preprocess | None) -> Adapter:
        """`preprocess` may repeat the model's own, as a guard's file does."""
        if None not in (preprocess, self.preprocess) and preprocess != self.preprocess:
            raise OodscopeError(
                f"The model brings the preprocessing that it was trained with, {self.preprocess}. Give no other."
            )
        processor = preprocess if comes_from(preprocess, "transformers") else None
        pretrained = recognise(self.network, processor) if not self.input_shape else None
        adapter = pretrained or Adapter(self.network, self.preprocess or preprocess)
        adapter.classes, adapter.columns = self.classes, self.columns
        keeps_shape = self.preprocess is None or isinstance(self.preprocess, Normalize)
        if keeps_shape and len(self.input_shape) == 3 and self.input_shape[0] in (1, 3):
            adapter.image_shape = self.input_shape
        return adapter

    def save(self, path: storage.PathLike) -> None:
        """Write one safetensors file, whose tensors are the network's `state_dict`."""
        step = self.preprocess
        content = {
            "architecture": self.architecture and asdict(self.architecture),
            "classes": self.classes,
            "columns": self.columns and asdict(self.columns),
            "input_shape": self.input_shape,
            "learned": learned_with(self.network),
            "preprocess": vars(step) if isinstance(step, Normalize) else step and "custom",
        }
        storage.write_tensors(path, "model", content, self.network.state_dict())


def needs_function(path: storage.PathLike) -> bool:
    """Whether this is a model's file that must be given its preprocessing function again."""
    if storage.kind_of(path) != "model":
        return False
    with storage.reading_tensors(path, "model") as (content, _):
        return bool(content["preprocess"] == "custom")


def load_model(
    path: storage.PathLike, model: nn.Module | None = None, *, preprocess: Preprocess | None = None
) -> TrainedModel:
    """Open what `oodscope.train` saved, in evaluation mode. The file runs no code.

    Args:
        path: the model's file.
        model: for weights of your own network, that network, which they are loaded into.
        preprocess: the function that training was given. `oodscope.Normalize` is saved, and needs no repeating.
    """
    with storage.reading_tensors(path, "model") as (content, weights):
        shape, classes = tuple(content["input_shape"]), tuple(content["classes"])
        require(is_of(content["input_shape"], list[int]) and is_of(content["classes"], list[str]), "shape or classes")
        stated, step = content["architecture"], content["preprocess"]
        architecture = stated and network(stated["name"], **stated["options"])
        if step == "custom" and preprocess is None:
            raise OodscopeError(
                f"{path} was trained with a preprocessing function, and a model file holds no code. "
                "Pass the same function again, with preprocess= or --preprocess."
            )
        step = preprocess if step == "custom" else step and Normalize(**step)
        if preprocess not in (None, step) and not comes_from(preprocess, "transformers"):
            raise OodscopeError(f"{path} brings the preprocessing that it was trained with ({step}). Give no other.")
        if model is None and architecture is None:
            raise OodscopeError(
                f"{path} holds the weights of your own network, and a model file holds no code. Name what builds "
                f"it: --model MODULE:CALLABLE --weights {path}, or oodscope.load_model(path, model)."
            )
        try:
            if model is None:
                with torch.device("meta"):  # so that a false size in the file allocates nothing
                    architecture.build(shape, len(classes)).load_state_dict(weights, assign=True)
                with torch.random.fork_rng(devices=[]):
                    model = architecture.build(shape, len(classes))
            unwrap(model).load_state_dict(weights)
        except RuntimeError as error:
            raise OodscopeError(
                f"The weights in {path} do not fit the model. Name the one that they were saved from. {error}"
            ) from error
        columns = content.get("columns") and Columns(**content["columns"])
        require(is_of(columns, Columns | None) and (step is None or callable(step)), "columns or preprocessing")
        require(is_of(learned := content.get("learned", {}), dict[str, list[float]]), "learned numbers")
        set_learned(unwrap(model), learned)
    return TrainedModel(unwrap(model), classes, shape, step, architecture, columns).eval()
