"""The command line. Commands import the library only when they run, which keeps `--help` quick."""

import importlib
import pkgutil
import sys
from typing import Annotated

import typer

import oodscope
from oodscope.cli import shared
from oodscope.errors import OodscopeError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for _module in pkgutil.iter_modules(__path__):  # a module's command is its function of the same name
    if _command := getattr(importlib.import_module(f"{__name__}.{_module.name}"), _module.name, None):
        app.command()(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(oodscope.__version__)
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Know when not to trust a PyTorch classifier: each input is known, shifted or novel."""
    from oodscope import progress

    context.with_resource(progress.shown(shared.leads()))


def main() -> None:
    try:
        app(prog_name="oodscope")
    except (OodscopeError, OSError) as error:
        from oodscope.report.tables import plain

        typer.echo(f"Error: {plain(str(error))}", err=True)
        sys.exit(1)
