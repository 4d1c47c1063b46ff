import sys
from pathlib import Path
from typing import Annotated

import typer

from oodscope.cli import shared


def audit(
    data: Annotated[Path, typer.Argument(metavar="DATA", help="Labelled data, in any form that `fit` takes.")],
    model: shared.Model = None,
    weights: shared.Weights = None,
    out: Annotated[Path | None, typer.Option(help="Write the CSV here, not to standard output.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML page of the suspicious inputs here.")] = None,
    shown: Annotated[int, typer.Option(min=1, help="How many inputs the page shows.")] = 100,
    classifier: Annotated[
        Path | None, typer.Option(help="Save the robust classifier here (.safetensors), for `oodscope classify`.")
    ] = None,
    unseen: Annotated[bool, typer.Option("--unseen", help="The model was not trained on these labels.")] = False,
    layers: Annotated[str, typer.Option(help="Lower layers that vote too: late, stages, none or NAME+NAME.")] = "late",
    classes: Annotated[str | None, typer.Option(help="The names of the class numbers, with commas between.")] = None,
    image_size: shared.ImageSize = None,
    mean: shared.Mean = None,
    std: shared.Std = None,
    preprocess: shared.Function = None,
    embedding_layer: shared.EmbeddingLayer = None,
    input_column: shared.InputColumn = None,
    label_column: shared.LabelColumn = None,
    encoding: shared.Encoding = None,
    decimal: shared.Decimal = None,
    sheet: shared.Sheet = None,
    device: shared.Device = None,
    batch_size: shared.BatchSize = None,
) -> None:
    """Rank the labels by how likely each is to be wrong. Exits with 3 if any row cannot be judged."""
    shared.check_outputs([out, report, classifier], [data, weights, model])
    shared.require_csv(out)

    import oodscope

    network, function = shared.model_and_preprocess(model, weights, preprocess, device)
    found = oodscope.audit(
        network,
        shared.data_reader(input_column, label_column, False, encoding, decimal, sheet)(data),
        unseen=unseen,
        classes=shared.names(classes),
        preprocess=shared.normalised(function, mean, std),
        layers=layers,
        embedding_layer=embedding_layer,
        image_size=shared.image_size(image_size),
        batch_size=batch_size,
        device=device,
    )
    if classifier is not None:
        found.classifier.save(classifier)
    if report is not None:
        found.write_html(report, shown)
    found.write_csv(out or sys.stdout.buffer)
    shared.say(str(found))
    if (found.reason != "").any():
        raise typer.Exit(shared.SOME_INVALID)
