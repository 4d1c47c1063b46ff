from pathlib import Path
from typing import Annotated

import typer

from oodscope.cli import shared


def benchmark(
    name: Annotated[str, typer.Argument(metavar="NAME", help="digits, objects, covid, or your own .toml file.")],
    data: shared.DataFolder = Path("data"),
    download: shared.Download = False,
    out: shared.ResultsFolder = None,
    detector: Annotated[
        list[str] | None, typer.Option(help="Repeatable; with options: knn,k=10. By default odin and all of one pass.")
    ] = None,
    recipe: Annotated[
        list[str] | None, typer.Option(help="Repeatable, each a model of its own; a+b trains with both at once.")
    ] = None,
    outliers: Annotated[Path | None, typer.Option(help="For recipes and detectors that use them.")] = None,
    preset: shared.Preset = "small",
    seed: shared.Seeds = None,
    epochs: shared.Epochs = None,
    cache: shared.CacheFolder = None,
    device: shared.Device = None,
) -> None:
    """Compare detectors and training recipes. An interrupted run keeps its finished parts."""
    shared.check_folder(out)

    from oodscope.processes import Team
    from oodscope.studies.benchmarks import running
    from oodscope.studies.lab import open_lab

    with Team.launched() as team:
        lab = open_lab(data, download, preset, seed or (), epochs, device, cache, team)
        report = running.benchmark(name, lab, detector or (), recipe or (), outliers, out if team.leads else None)
    shared.publish(report, out)
