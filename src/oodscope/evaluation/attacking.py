"""`attack`: adversarial copies of raw inputs, and the triples on which their detection is measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from oodscope import progress
from oodscope.arrays import as_array
from oodscope.data.classes import choose_classes, require_agreement
from oodscope.errors import OodscopeError
from oodscope.guard.holdout import Holdout
from oodscope.models.connecting import Options, connect
from oodscope.models.observing import observe
from oodscope.models.view import View
from oodscope.perturb.attacks import in_range, named_attack, require_gradients

Noise = float | Literal["matched"]
"""The deviation of Gaussian noise, as a share of the inputs' range; or as much as the attack changed each input."""

USUAL_NOISE = 0.01
TENSORS_ONLY = "An attack needs input gradients, and so a classifier and raw inputs that are tensors."


def attack(
    model: Any,
    data: Any,
    method: str = "fgsm",
    *,
    classes: Sequence[object] | None = None,
    preprocess: Any = None,
    batch_size: int | None = None,
    device: str | None = None,
    **options: float,
) -> Tensor:
    """Copies of the raw inputs, within their range, changed to be misclassified. The model is left as found.

    Args:
        model: a classifier, which gets the inputs after `preprocess`.
        data: as for `fit`. Without labels, each input is led away from the model's own answer.
        method: "fgsm", "bim", "deepfool" or "cw".
        classes: the class names, in the order of the model's outputs.
        options: the attack's, such as `epsilon=0.03`. Sizes are shares of the inputs' range.
    """
    run = named_attack(method, **options)
    settings = Options(preprocess, batch_size=batch_size, device=device, needs_embedding=False, needs_gradients=True)
    met = connect(model, data, settings, "data")
    rows = Holdout.join(Holdout.batches(observe(met.extractor, met.source, "Reading the data"), True, "data"))
    if met.extractor is None or not rows.inputs or (logits := rows.features.logits) is None:
        raise OodscopeError(TENSORS_ONLY)
    if len({batch.shape[1:] for batch in rows.inputs}) > 1:
        raise OodscopeError("The inputs differ in shape. Attack those of one shape at a time.")
    answers = as_array(logits.argmax(dim=1))
    if rows.labels is not None:
        named, stated = met.extractor.adapter.classes if classes is None else classes, met.source.classes
        order = choose_classes(logits.shape[1], named, stated, [rows.labels], rows.labels, answers, classes is None)
        if rows.labels.dtype.kind == "U":  # names leave the order of the outputs open
            require_agreement(order, order.find(rows.labels), answers, "data")
        answers = order.find(rows.labels)
    view = View.over(met.extractor, *met.extractor.range_seen or (0, 1))
    require_gradients(view, rows.inputs[0])
    parts = iter(torch.from_numpy(answers).to(view.device).split([len(batch) for batch in rows.inputs]))
    batches = progress.track(rows.inputs, "Attacking", len(rows))
    return torch.cat([run(view, batch.to(view.device), next(parts)).to(batch) for batch in batches])


@dataclass(frozen=True)
class Triples:
    """A clean, a noisy and an attacked copy of each input that the model classifies rightly (Lee et al. 2018)."""

    clean: Tensor
    noisy: Tensor
    attacked: Tensor
    withstood_noise: Tensor
    withstood_attack: Tensor

    @classmethod
    @torch.no_grad()
    def of(
        cls, model: View, inputs: Tensor, attacked: Tensor, classes: Tensor, noise: Noise, random: torch.Generator
    ) -> Self:
        """For a batch of inputs that the model gives those `classes`."""
        change = (attacked - inputs).square().mean(tuple(range(1, inputs.ndim)), keepdim=True).sqrt()
        size = change if noise == "matched" else noise * model.span
        noisy = in_range(model, inputs + size * torch.randn(inputs.shape, generator=random).to(inputs), inputs)
        return cls(inputs, noisy, attacked, *(model.logits(x).argmax(dim=1) == classes for x in (noisy, attacked)))

    @property
    def counted(self) -> Tensor:
        """Which triples count: the noisy copy is still classified rightly, and the attacked one is not."""
        return self.withstood_noise & ~self.withstood_attack

    def kept(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.clean[self.counted], self.noisy[self.counted], self.attacked[self.counted]
