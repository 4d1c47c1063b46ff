from pathlib import Path
from typing import Annotated

import typer

from oodscope.cli import shared
from oodscope.studies import papers


def reproduce(
    study: Annotated[str, typer.Argument(metavar="STUDY", help=", ".join(papers.STUDIES))],
    data: shared.DataFolder = Path("data"),
    download: shared.Download = False,
    out: shared.ResultsFolder = None,
    preset: shared.Preset = "small",
    seed: shared.Seeds = None,
    epochs: shared.Epochs = None,
    cache: shared.CacheFolder = None,
    device: shared.Device = None,
) -> None:
    """Repeat a paper's experiments, and judge each of its claims."""
    shared.check_folder(out)

    from oodscope.studies.lab import open_lab

    report = papers.reproduce(study, open_lab(data, download, preset, seed or (), epochs, device, cache))
    shared.publish(report, out)
