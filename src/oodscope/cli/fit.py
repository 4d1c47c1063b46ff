from pathlib import Path
from typing import Annotated, Any

import typer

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
    false_alarm: Annotated[float, typer.Option(help="The share of ordinary inputs that may be called novel.")] = 0.05,
    assurance: Annotated[float | None, typer.Option(help="0.95 makes the rate hold with 95% confidence.")] = None,
    per_class: Annotated[bool, typer.Option("--per-class", help="Keep the rate within each predicted class.")] = False,
    classes: Annotated[str | None, typer.Option(help="Class names in the model's order, with commas between.")] = None,
    image_size: Annotated[
        str | None, typer.Option(help="Resize and crop images to this: 224, or 240x320 (HxW).")
    ] = None,
    mean: Annotated[str | None, typer.Option(help="Subtracted from inputs: one number, or one a channel.")] = None,
    std: Annotated[str | None, typer.Option(help="Then divides them. Both are saved in the guard.")] = None,
    preprocess: shared.Function = None,
    embedding_layer: Annotated[str | None, typer.Option(help="The layer that gives the embedding.")] = None,
    style_layer: Annotated[str | None, typer.Option(help="The layer that gives the style statistics.")] = None,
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
    if preprocess and (mean or std):
        raise OodscopeError("Give either --preprocess or --mean and --std; the function can normalise too.")
    shared.check_outputs([out], [data, holdout, weights])
    size = (
        None if image_size is None else [int(n) for n in _numbers(image_size.lower().replace("x", ","), "--image-size")]
    )
    name, *settings = (part.strip() for part in detector.split(","))
    options = {key: _numbers(value, f"--detector's {key}")[0] for key, _, value in (s.partition("=") for s in settings)}

    import oodscope

    network, function = shared.model_and_preprocess(model, weights, preprocess, device)
    if not unseen and holdout is None:
        network = _untrained_on(data, network, new_head, device)
    read = shared.data_reader(input_column, label_column, no_labels, encoding, decimal, sheet)
    if mean or std:
        function = oodscope.Normalize(_numbers(mean or "0", "--mean"), _numbers(std or "1", "--std"))
    guard = oodscope.fit(
        network,
        None if holdout is None else read(data),
        read(holdout),
        oodscope.detector(name, **options),
        false_alarm,
        unseen=read(data) if holdout is None else None,
        classes=None if classes is None else [each.strip() for each in classes.split(",")],
        preprocess=function,
        assurance=assurance,
        per_class=per_class,
        embedding_layer=embedding_layer,
        style_layer=style_layer,
        image_size=None if size is None else (size[0], size[-1]),
        batch_size=batch_size,
        new_head=new_head,
        device=device,
        seed=seed,
    )
    guard.save(out)
    shared.show([guard.describe()])
    shared.say(f"Saved {out}")


def _untrained_on(data: Path, model: Any, new_head: bool, device: str | None) -> Any:
    """DATA is split without being asked only where no classifier can have been trained on it."""
    from oodscope.data.batches import Reading
    from oodscope.data.opening import open_data
    from oodscope.models.opening import adapter_for

    if isinstance(model, str):
        model = adapter_for(model, None, device)
        safe = new_head or model.is_encoder
    elif model is None and data.suffix.lower() in (".npz", ".safetensors"):
        first = open_data(data, Reading()).peek()
        safe = first is None or getattr(first.inputs, "logits", None) is None
    else:
        safe = model is None
    if not safe:
        raise OodscopeError(
            "Give either --holdout, with data that the model was not trained on, or --unseen if it saw none of "
            "DATA. Thresholds set on training data break the false-alarm rate."
        )
    return model


def _numbers(text: str, option: str) -> list[float]:
    try:
        return [int(part) if part.strip().isdigit() else float(part) for part in text.split(",")]
    except ValueError:
        raise OodscopeError(f"{option} must be given in numbers, not `{text}`. See `oodscope fit --help`.") from None
