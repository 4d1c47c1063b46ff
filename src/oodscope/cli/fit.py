from pathlib import Path
from typing import Annotated

import typer

from oodscope import options
from oodscope.cli import shared
from oodscope.errors import OodscopeError


def fit(
    data: Annotated[Path, typer.Argument(metavar="DATA", help=shared.DATA_HELP)],
    out: Annotated[Path, typer.Option(help="Where to save the guard (.safetensors).")],
    model: shared.Model = None,
    weights: shared.Weights = None,
    holdout: Annotated[Path | None, typer.Option(help="Ordinary data that the model was not trained on.")] = None,
    unseen: Annotated[
        bool, typer.Option("--unseen", help="The model never saw DATA: split the holdout off it.")
    ] = False,
    detector: Annotated[str, typer.Option(help="See `oodscope detectors`. With options: knn,k=10.")] = "auto",
    outliers: Annotated[
        Path | None, typer.Option(metavar="DATA", help="Inputs to reject, or an attack such as fgsm, to tune it on.")
    ] = None,
    shifted: Annotated[
        Path | None,
        typer.Option(metavar="DATA", help="Inputs of the known classes in another style, which auto learns to accept."),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A style change, such as colour, that would change the label; repeat it."),
    ] = None,
    false_alarm: Annotated[float, typer.Option(help="The share of ordinary inputs that may be called novel.")] = 0.05,
    assurance: Annotated[float | None, typer.Option(help="0.95 makes the rate hold with 95% confidence.")] = None,
    per_class: Annotated[bool, typer.Option("--per-class", help="Keep the rate within each predicted class.")] = False,
    classes: shared.ClassNames = None,
    image_size: shared.ImageSize = None,
    mean: shared.Mean = None,
    std: shared.Std = None,
    preprocess: shared.Function = None,
    embedding_layer: shared.EmbeddingLayer = None,
    style_layer: shared.StyleLayer = None,
    new_head: Annotated[
        bool, typer.Option("--new-head", help="Use the model as an encoder for DATA's classes.")
    ] = False,
    input_column: shared.InputColumn = None,
    label_column: shared.LabelColumn = None,
    no_labels: shared.NoLabels = False,
    encoding: shared.Encoding = None,
    decimal: shared.Decimal = None,
    sheet: shared.Sheet = None,
    device: shared.Device = None,
    batch_size: shared.BatchSize = None,
    seed: Annotated[int, typer.Option(min=0, help="For the split of --unseen.")] = 0,
) -> None:
    """Fit a guard. With no model, a pretrained encoder and a classifier are supplied."""
    if unseen and holdout is not None:
        raise OodscopeError("Give either --holdout or --unseen, not both.")
    shared.check_outputs([out], [data, holdout, weights, model, outliers, shifted])
    size, (name, settings) = shared.image_size(image_size), options.parse(detector)

    import oodscope
    from oodscope.guard.splitting import never_trained_on
    from oodscope.processes import use_own_gpu

    use_own_gpu()
    network, function = shared.model_and_preprocess(model, weights, preprocess, device)
    function = shared.normalised(function, mean, std)
    if not unseen and holdout is None:
        network = never_trained_on(data, network, new_head, device)
    read = shared.data_reader(input_column, label_column, no_labels, encoding, decimal, sheet)
    guard = oodscope.fit(
        network,
        None if holdout is None else read(data),
        read(holdout),
        oodscope.detector(name, **settings),
        false_alarm,
        unseen=read(data) if holdout is None else None,
        outliers=read(outliers),
        shifted=read(shifted),
        exclude=exclude or (),
        classes=shared.names(classes),
        preprocess=function,
        assurance=assurance,
        per_class=per_class,
        embedding_layer=embedding_layer,
        style_layer=style_layer,
        image_size=size,
        batch_size=batch_size,
        new_head=new_head,
        device=device,
        seed=seed,
        distributed=True,
    )
    if shared.leads():
        guard.save(out)
    shared.show([guard.describe()])
    shared.say(f"Saved {out}")
