from pathlib import Path
from typing import Annotated

import typer

from oodscope.cli import shared

MODEL_HELP = (
    "convnet, lenet5, mlp or resnet18, with any options (resnet18,width=16); a trained model's file; "
    "or MODULE:CALLABLE."
)


def train(
    data: Annotated[Path, typer.Argument(metavar="DATA", help=shared.DATA_HELP)],
    model: Annotated[str, typer.Option(help=MODEL_HELP)],
    out: Annotated[Path, typer.Option(help="Where to save the model (.safetensors).")],
    weights: shared.Weights = None,
    recipe: Annotated[
        list[str] | None, typer.Option(help="See `oodscope recipes`. Repeatable. With options: NAME,OPTION=VALUE.")
    ] = None,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the data.")] = 10,
    outliers: Annotated[Path | None, typer.Option(help="Inputs of other classes, for recipes that use them.")] = None,
    teacher: Annotated[
        str | None, typer.Option(help="For recipes that use one: a trained model's file, or MODULE:CALLABLE.")
    ] = None,
    teacher_weights: Annotated[Path | None, typer.Option(help="For a teacher given as MODULE:CALLABLE.")] = None,
    shift: Annotated[int, typer.Option(min=0, help="Move each image by up to this many pixels.")] = 0,
    flip: Annotated[bool, typer.Option("--flip", help="Mirror half of the images.")] = False,
    optimiser: Annotated[str, typer.Option(help="adamw or sgd.")] = "adamw",
    rate: Annotated[float | None, typer.Option(help="The peak learning rate: 0.002 for adamw, 0.05 for sgd.")] = None,
    weight_decay: Annotated[float | None, typer.Option(help="0.01 for adamw, 0.0005 for sgd.")] = None,
    warm_up: Annotated[float, typer.Option(help="The share of steps over which the rate rises.")] = 0.1,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Rows a step: 128, or fewer for small data.")] = None,
    precision: Annotated[str | None, typer.Option(help="float32, or mixed bfloat16 or float16.")] = None,
    classes: shared.ClassNames = None,
    image_size: shared.ImageSize = None,
    mean: shared.Mean = None,
    std: shared.Std = None,
    preprocess: shared.Function = None,
    embedding_layer: shared.EmbeddingLayer = None,
    style_layer: shared.StyleLayer = None,
    input_column: shared.InputColumn = None,
    label_column: shared.LabelColumn = None,
    encoding: shared.Encoding = None,
    decimal: shared.Decimal = None,
    sheet: shared.Sheet = None,
    device: shared.Device = None,
    seed: Annotated[int, typer.Option(min=0, help="For the first weights, the order and the augmentation.")] = 0,
) -> None:
    """Train a classifier. After an interruption, the same command resumes."""
    shared.check_outputs([out], [data, weights, outliers, teacher_weights, model, teacher])

    import oodscope
    from oodscope.models.saved import needs_function
    from oodscope.processes import use_own_gpu
    from oodscope.training.hardware import own_randomness

    use_own_gpu()
    teachers_step = preprocess if teacher_weights and needs_function(teacher_weights) else None
    with own_randomness(seed):
        network, function = shared.model_and_preprocess(model, weights, preprocess, device)
        taught_by = shared.model_and_preprocess(teacher, teacher_weights, teachers_step, device)[0]
    read = shared.data_reader(input_column, label_column, False, encoding, decimal, sheet)
    oodscope.train(
        network,
        read(data),
        recipe or "plain",
        epochs,
        outliers=shared.data_reader(input_column, None, True, encoding, decimal, sheet)(outliers),
        teacher=taught_by,
        out=out,
        classes=shared.names(classes),
        preprocess=shared.normalised(function, mean, std),
        augment=oodscope.Augment(shift, flip) if shift or flip else None,
        optimiser=optimiser,
        rate=rate,
        weight_decay=weight_decay,
        warm_up=warm_up,
        batch_size=batch_size,
        seed=seed,
        precision=precision,
        device=device,
        image_size=shared.image_size(image_size),
        embedding_layer=embedding_layer,
        style_layer=style_layer,
    )
    shared.say(f"Saved {out}")
