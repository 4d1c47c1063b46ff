"""`train`: from a model, labelled data and recipes to a trained model and its file."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from oodscope import storage
from oodscope.data.batches import Inputs, Reading
from oodscope.data.classes import choose_classes
from oodscope.data.opening import open_data
from oodscope.errors import OodscopeError
from oodscope.features import Needs
from oodscope.models.adapter import Adapter
from oodscope.models.connecting import Options, first_reading
from oodscope.models.extractor import Extractor
from oodscope.models.fingerprint import Probe
from oodscope.models.networks import NETWORKS, Network, network_from
from oodscope.models.normalize import Normalize
from oodscope.models.opening import adapter_for, choose_device, is_model_file, open_model_file
from oodscope.models.saved import TrainedModel
from oodscope.recipes.base import Recipe, recipes_from
from oodscope.training import loop
from oodscope.training.class_order import class_order
from oodscope.training.hardware import own_randomness
from oodscope.training.objective import Training
from oodscope.training.rows import Rows, read_rows
from oodscope.training.settings import Settings
from oodscope.training.teacher import Teacher

NEEDS = {
    "outliers": "inputs of classes other than the model's, as outliers= or --outliers",
    "teacher": "a model that was trained on the same classes, as teacher= or --teacher",
}


@torch.inference_mode(False)
def train(
    model: Any,
    train: Any,
    recipe: str | Recipe | Sequence[str | Recipe] = "plain",
    epochs: int = 10,
    *,
    outliers: Any = None,
    teacher: Any = None,
    out: storage.PathLike | None = None,
    classes: Sequence[object] | None = None,
    preprocess: Any = None,
    augment: Callable[[Tensor], Tensor] | None = None,
    optimiser: str = "adamw",
    rate: float | None = None,
    weight_decay: float | None = None,
    warm_up: float = 0.1,
    batch_size: int | None = None,
    seed: int = 0,
    precision: str | None = None,
    device: str | None = None,
    image_size: int | tuple[int, int] | None = None,
    embedding_layer: str | None = None,
    style_layer: str | None = None,
) -> nn.Module:
    """Train a classifier, and return it in evaluation mode.

    Args:
        model: any module, which is trained in place; a file that `out` wrote; or a reference network, by name or
            from `oodscope.network`, which is built to fit the data and normalises its inputs itself.
        train: labelled data, in any form that `fit` takes.
        recipe: a name, a recipe, or a list of them, whose losses add up.
        epochs: passes over the data.
        outliers: inputs of other classes, for the recipes that use them.
        teacher: a trained model with the same classes, for the recipes that use one.
        out: where to save the model. Until then `<out>.checkpoint` is kept, and the same call resumes from it.
        classes: the class names, in the order of the model's outputs.
        preprocess: applied to each batch after `augment`; or a transformers model's tokenizer or processor.
        augment: a random change to a batch of raw inputs on the device, such as `oodscope.Augment(shift=2)`.
        optimiser: `adamw`, or `sgd` with Nesterov momentum.
        rate: the peak learning rate: 0.002 for `adamw`, 0.05 for `sgd`, and a fortieth for pretrained models.
        weight_decay: 0.01 for `adamw` and 0.0005 for `sgd`.
        warm_up: the share of steps over which the rate rises, before it falls along a cosine.
        batch_size: rows a step, over all processes: 128, or fewer for small data. A `DataLoader` keeps its own.
        seed: for the order, augmentation and dropout, and the first weights of a reference network.
        precision: `float32`, or mixed `bfloat16` or `float16`. By default that of `accelerate launch`.
        device: where to train. By default where the module is, and for other models a GPU, if there is one.
        image_size: what to resize and crop image files to.
        embedding_layer: as for `fit`, where a recipe reads the embedding.
        style_layer: as for `fit`, where a recipe reads the style statistics.
    """
    settings = Settings(epochs, batch_size, optimiser, rate, weight_decay, warm_up, seed, precision)
    recipes = recipes_from(recipe)
    _check_arguments(recipes, train, batch_size, out, outliers=outliers, teacher=teacher)
    model = _opened(model, preprocess, device)
    adapter = None if isinstance(model, Network) else _adapter(model, preprocess)
    size = image_size or (model.image_size if isinstance(model, Network) else None)
    reading = first_reading(adapter, Options(image_size=size, classes=classes))
    reading = reading if adapter is not None else replace(reading, kind="tensor", model_device="cpu")
    with own_randomness(settings.seed):
        source = open_data(train, reading)
        data = read_rows(train, source, reading, "training data")
        if data.labels is None:
            raise OodscopeError("Training needs labels. Give (inputs, labels), a label column, or a folder a class.")
        if adapter is None:
            names = choose_classes(None, classes, source.classes, [data.labels], None, None).names
            model = _built(model, data, names, preprocess).to(choose_device(device))
            adapter = model.adapter(None)
        embedding_read = any(Needs.EMBEDDING in each.reads for each in recipes)
        extractor = Extractor.examining(adapter, data.example, embedding_layer, style_layer, embedding_read)
        order = class_order(extractor, data, classes, source.classes)
        foreign = None if outliers is None else _outliers(outliers, data, replace(reading, columns=source.columns))
        teacher = None if teacher is None else Teacher.of(teacher, extractor, preprocess, data, order)
    checkpoint = None if out is None else Path(f"{os.fspath(out)}.checkpoint")
    loop.run(Training(extractor, data, order, settings, augment, foreign, teacher), recipes, checkpoint)
    shape = tuple(next(adapter.feeds(data.example[:2])).main.shape[1:]) if isinstance(data.example, Tensor) else ()
    described = model if isinstance(model, TrainedModel) else TrainedModel(adapter.model, (), shape)
    described.classes, described.preprocess = order.aliases or order.names, adapter.preprocess
    described.columns = source.columns or described.columns
    if out is not None and checkpoint is not None:
        _save(described, out, checkpoint)
    trained: nn.Module = model.eval()
    return trained


def _check_arguments(recipes: list[Recipe], data: Any, batch_size: int | None, out: Any, **given: Any) -> None:
    for each in recipes:
        if missing := [NEEDS[name] for name in each.takes if given[name] is None]:
            raise OodscopeError(f"The `{each.name}` recipe needs {', and '.join(missing)}.")
    for name, value in given.items():
        if value is not None and not any(name in each.takes + each.may_take for each in recipes):
            raise OodscopeError(f"The chosen recipe does not use the {name}. Leave that out, or choose one that does.")
    if isinstance(data, DataLoader) and batch_size is not None:
        raise OodscopeError("A DataLoader has its own batch size. Leave batch_size out, or pass its dataset.")
    if out is not None and (Path(out).is_dir() or not Path(out).resolve().parent.is_dir()):
        raise OodscopeError(f"Cannot write {out}. Name a file in a folder that exists.")


def _opened(model: Any, preprocess: Any, device: str | None) -> Any:
    if is_model_file(model):
        return open_model_file(model, preprocess, device)
    if isinstance(model, str | os.PathLike):
        if (reference := network_from(os.fspath(model))) is None:
            raise OodscopeError(
                f"There is no network `{model}`. Give {', '.join(NETWORKS)}, a .safetensors file that training "
                "saved, or your own module (MODULE:CALLABLE on the command line), which may be a pretrained one."
            )
        return reference
    return model.to(choose_device(device)) if device is not None and isinstance(model, nn.Module) else model


def _adapter(model: Any, preprocess: Any) -> Adapter:
    adapter = adapter_for(model, preprocess, None)
    if adapter.is_encoder:
        raise OodscopeError("The model gives embeddings, not class scores. Add a head, or let `fit` fit one on it.")
    return adapter


def _built(architecture: Network, data: Rows, classes: tuple[str, ...], preprocess: Any) -> TrainedModel:
    """Without other preprocessing, each channel or column is standardised."""
    if not isinstance(data.example, Tensor) or not (preprocess or data.example.is_floating_point()):
        raise OodscopeError(
            f"`{architecture.name}` takes image files or float tensors, such as pixels over 255. For texts or sounds, "
            "train your own module, or let `fit` fit a classifier on a pretrained encoder."
        )
    if len(classes) < 2:
        raise OodscopeError("The training data has a single class. Give at least two.")
    sample = data.scaling_sample()
    if preprocess is None:
        deviation, mean = torch.std_mean(sample.double(), dim=[0, *range(2, sample.ndim)], correction=0)
        preprocess = Normalize(mean.tolist(), deviation.where(deviation > 1e-6 * mean.abs(), 1).tolist())
    shape = tuple(preprocess(sample[:2]).shape[1:])
    return TrainedModel(architecture.build(shape, len(classes)), classes, shape, preprocess, architecture)


def _outliers(outliers: Any, data: Rows, reading: Reading) -> Rows:
    reading = replace(Probe.like(data.example).reading(reading), labels=False)
    whole = outliers if not isinstance(outliers, DataLoader) else iter(outliers)  # to be drawn from at random
    rows = read_rows(whole, open_data(whole, reading), reading, "outlier data")
    own, theirs = _form(data.example), _form(rows.example)
    if own != theirs:
        raise OodscopeError(f"The outliers must have the training inputs' shape or kind, {own}, not {theirs}.")
    return rows


def _form(inputs: Inputs) -> str:
    if not isinstance(inputs, Tensor):
        return inputs.kind
    return f"{tuple(inputs.shape[1:])} {'floats' if inputs.is_floating_point() else 'integers'}"


def _save(model: TrainedModel, out: storage.PathLike, checkpoint: Path) -> None:
    """By the first process, while any others wait."""
    shared = torch.distributed.is_initialized()
    if not shared or torch.distributed.get_rank() == 0:
        model.save(out)
        checkpoint.unlink(missing_ok=True)
    if shared:
        torch.distributed.barrier()
