"""The `rondel` command: parse flags, call the Python API, print."""

import io
import os
import sys
import warnings
from typing import NoReturn

import typer

from rondel.cli.commands import app
from rondel.errors import RondelError, RondelWarning


def main(arguments: list[str] | None = None) -> NoReturn:
    """A user's mistake ends in a line or two on stderr, and exit status 2."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    with warnings.catch_warnings():
        warnings.simplefilter("always", RondelWarning)
        warnings.showwarning = _show_warning
        try:
            status = app(arguments or ["--help"], prog_name="rondel", standalone_mode=False)
            sys.stdout.flush()
        except BrokenPipeError:  # the reader has seen enough, as with `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            status = 0
        except typer.TyperException as error:
            _fail(" ".join(getattr(error, "format_message", error.__str__)().split()))
        except RondelError as error:
            _fail(str(error))
        except OSError as error:
            _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    sys.exit(status or 0)


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def _show_warning(message: Warning | str, *rest: object, **named: object) -> None:
    print(f"warning: {message}", file=sys.stderr)
