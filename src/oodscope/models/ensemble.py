"""Several trained classifiers as one."""

import os
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from oodscope import storage
from oodscope.arrays import widen
from oodscope.errors import OodscopeError
from oodscope.features import two_class
from oodscope.models.adapter import Adapter, Preprocess
from oodscope.models.borrowing import as_rows, output_parts, unwrap
from oodscope.models.layers import Votes
from oodscope.models.saved import TrainedModel, load_model


class Ensemble(nn.Module):
    """A classifier that returns the logarithm of its members' mean softmax, for the `ensemble` detector.

    Args:
        members: modules that take the same tensors and return logits for the same classes, or files that `train`
            saved. On the command line, join the files with +.
    """

    def __init__(self, members: Iterable[nn.Module | storage.PathLike]) -> None:
        super().__init__()
        given = [members] if isinstance(members, str | os.PathLike) else members
        opened = [load_model(each) if isinstance(each, str | os.PathLike) else unwrap(each) for each in given]
        if len(opened) < 2:
            raise OodscopeError("An ensemble needs at least two members. Train more, each with another seed.")
        described = [each for each in opened if isinstance(each, TrainedModel)]
        for part in ("classes", "input_shape", "columns"):
            found = [getattr(each, part) for each in described]
            if others := [each for each in found if each != found[0]]:
                raise OodscopeError(
                    f"The members of an ensemble differ in their {part.replace('_', ' ')}: {found[0]} and "
                    f"{others[0]}. Train all on the same data."
                )
        self.members, self.votes = nn.ModuleList(opened), Votes()
        self.training = any(each.training for each in opened)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = (output_parts(member(inputs.clone()))[0] for member in self.members)  # one may work in place
        logits = [two_class(widen(as_rows(output, len(inputs))), dim=1) for output in outputs]
        if len(widths := {each.shape[1] for each in logits}) > 1:
            raise OodscopeError(f"The members of an ensemble have {sorted(widths)} outputs. All need the same classes.")
        votes = self.votes(torch.cat(logits, dim=1))
        return log_mean_softmax(votes.unflatten(1, (len(logits), -1)))

    def adapter(self, preprocess: Preprocess | None) -> Adapter:
        """Members that `train` made bring their own preprocessing, class names and image size."""
        described = next((each for each in self.members if isinstance(each, TrainedModel)), None)
        if described is None:
            return Adapter(self, preprocess)
        adapter, like = Adapter(self, None if described.preprocess else preprocess), described.adapter(preprocess)
        adapter.classes, adapter.columns, adapter.image_shape = like.classes, like.columns, like.image_shape
        return adapter


def log_mean_softmax(logits: Tensor) -> Tensor:
    """From N×M×K logits, the logarithm of the mean of each row's M softmaxes."""
    return logits.log_softmax(dim=2).logsumexp(dim=1).log_softmax(dim=1)


def disagreement(logits: Tensor) -> Tensor:
    """Likewise, the mean KL divergence of each softmax from that mean: the mutual information."""
    each = logits.log_softmax(dim=2)
    return (each.exp() * (each - log_mean_softmax(logits)[:, None])).sum(dim=2).mean(dim=1)


def member_files(model: object) -> list[str]:
    """The files in a name such as `a.safetensors+b.safetensors`, or none for any other model."""
    if not isinstance(model, str) or os.path.exists(model):
        return []
    files = model.split("+")
    return files if len(files) > 1 and all(Path(file).suffix or os.path.exists(file) for file in files) else []
