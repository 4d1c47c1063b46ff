"""Running the command line in this process, which saves importing torch for each test."""

import contextlib
import io
import sys
from types import SimpleNamespace
from unittest import mock

from oodscope.cli import main


def run(*words, stdin=b""):
    out, err = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["oodscope", *map(str, words)]),
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin))),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            return SimpleNamespace(status=stop.code, out=out.buffer.getvalue().decode(), err=err.getvalue())
