from pathlib import Path
from typing import Annotated

import typer

from oodscope.cli import shared


def leaderboard(
    data: shared.DataFolder = Path("data"),
    out: shared.ResultsFolder = None,
    settings: Annotated[str | None, typer.Option(help="With commas between, such as digits,clinc150.")] = None,
    detectors: Annotated[
        list[str] | None, typer.Option(help="With spaces between, or repeated: 'auto knn,k=10'. By default all.")
    ] = None,
    rows: Annotated[str, typer.Option(help="Of each test set: odd to report, or even to develop on.")] = "odd",
    epochs: shared.Epochs = None,
    cache: shared.CacheFolder = None,
    device: shared.Device = None,
) -> None:
    """Rank every detector and auto beside pytorch-ood's, on images, text, audio, tables and embeddings."""
    shared.check_folder(out)

    from oodscope.studies.lab import open_lab
    from oodscope.studies.leaderboard import running

    lab = open_lab(data, False, "small", (), epochs, device, cache)
    labels = " ".join(detectors or ()).split()
    report = running.leaderboard(lab, shared.names(settings) or (), labels, rows, out)
    shared.show(report.sections[0].tables if out else report.tables())
    if out:
        shared.say(f"Every detector's figures are in results.json, results.md and report.html in {out}")
