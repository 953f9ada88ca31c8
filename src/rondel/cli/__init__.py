"""The `rondel` command: parse flags, call the Python API, print."""

import io
import sys
import warnings
from typing import NoReturn

import typer

from rondel.cli.commands import app
from rondel.errors import RondelError, RondelWarning, is_out_of_memory
from rondel.terminal import say, silence


def main(arguments: list[str] | None = None) -> NoReturn:
    """Runs the command. A user's mistake ends in a line or two on stderr, and exit status 2."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    with warnings.catch_warnings():
        warnings.simplefilter("always", RondelWarning)
        warnings.showwarning = _show_warning
        try:
            status = _run(arguments or ["--help"])
        except typer.TyperException as error:
            _fail(" ".join(getattr(error, "format_message", error.__str__)().split()))
        except RondelError as error:
            _fail(str(error))
        except Exception as error:
            if is_out_of_memory(error):
                _fail(_OUT_OF_MEMORY)
            if not isinstance(error, OSError):
                raise
            _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    sys.exit(status)


_OUT_OF_MEMORY = (
    "out of memory; use less data or, to train, a lower --batch-size, --hidden or --max-length"
)


def _run(arguments: list[str]) -> int:
    """Returns the exit status. A closed pipe is no failure: its reader has seen enough, as with `|
    head`."""
    original = sys.stdout
    try:
        status = app(arguments, prog_name="rondel", standalone_mode=False)
        sys.stdout.flush()
    except (BrokenPipeError, SystemExit) as stop:
        # typer and rich turn a closed pipe into status 1.
        if not any(isinstance(error, BrokenPipeError) for error in (stop, stop.__context__)):
            raise
        silence(original)
        return 0
    return status or 0


def _fail(message: str) -> NoReturn:
    say(f"error: {message}")
    sys.exit(2)


def _show_warning(message: Warning | str, *rest: object, **named: object) -> None:
    say(f"warning: {message}")
