"""Text for a terminal, which must not obey the control codes in a user's data."""

import os
import re
import sys
from typing import TextIO

# All but tabs and line ends; and the marks that turn the direction of writing around.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Returns the text with its control codes escaped as in JSON."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def write_data(text: str) -> None:
    """Writes to stdout. A file or a pipe gets it as it is."""
    sys.stdout.write(printable(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def say(text: str) -> None:
    """Prints a line on stderr. The work goes on if nobody reads that any more."""
    try:
        print(printable(text), file=sys.stderr, flush=True)
    except BrokenPipeError:
        silence(sys.stderr)


def silence(stream: TextIO) -> None:
    """Discards what is written to a closed pipe, which Python would flush again at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
