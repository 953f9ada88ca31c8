"""Prints docs/reference.md, from the docstrings and the flags. `make docs` stores it."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator

import typer

import rondel
from rondel.cli.commands import app
from rondel.diagnostics.report import Report
from rondel.nn.accelerated import Accelerated

_HEAD = """# Reference

Every [command](#commands) and every public name in [Python](#python). `make docs` writes this page
from the code. In Python a flag is a keyword: `--batch-size 16` is `batch_size=16`.
"""


def commands() -> Iterator[str]:
    """Flags that several commands share are listed once, by their group."""
    groups: dict[str, dict[str, str]] = {}
    yield "## Commands"
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [p.name.upper() for p in command.params if p.param_type_name == "argument"]
        yield f"### `{' '.join(['rondel', name, *arguments])}`\n\n{command.help}"
        rows, shared = [], {}
        for parameter in command.params:
            if isinstance(group := parameter.rich_help_panel, str):
                groups.setdefault(group, {})[parameter.name] = _row(parameter)
                shared[group] = f"[{group}](#{group.lower()}-flags)"
            else:
                rows.append(_row(parameter))
        yield _table(rows)
        if shared:
            yield f"It also takes the flags of {', '.join(shared.values())}."
    for group, rows_by_name in groups.items():
        yield f"### {group} flags\n\n{_table(list(rows_by_name.values()))}"


def _row(parameter: typer.core.TyperOption | typer.core.TyperArgument) -> str:
    if parameter.param_type_name == "argument":
        return f"| `{parameter.name.upper()}` | {parameter.help} |"
    value = f" {parameter.metavar}" if parameter.metavar else ""
    names = ", ".join(f"`{name}{value}`" for name in parameter.opts + parameter.secondary_opts)
    default = f" The default is `{parameter.default}`." if parameter.default else ""
    return "| " + names.replace("|", "\\|") + f" | {parameter.help}{default} |"


def _table(rows: list[str]) -> str:
    return "\n".join(["| Argument | Meaning |", "| --- | --- |", *rows])


def python_names() -> Iterator[str]:
    yield "## Python"
    for module in (rondel, rondel.cells, rondel.runtime, rondel.diagnostics, rondel.estimators):
        for name in module.__all__:
            yield from _described(f"{module.__name__}.{name}", getattr(module, name))
    yield from _described("Report", Report)


def _described(name: str, thing: Callable[..., object]) -> Iterator[str]:
    made_by_rondel = name.endswith(("Model", "Stream", "Error", "Warning", "Report"))
    yield f"### `{name}`"
    if not made_by_rondel:
        yield f"`{name.rpartition('.')[2]}{_signature(thing)}`"
    yield _markdown(thing.__doc__)
    members = {
        member: getattr(thing, member)
        for base in reversed(getattr(thing, "__mro__", []))
        if base.__module__.startswith("rondel") and base is not Accelerated
        for member, value in vars(base).items()
        if not member.startswith("_") and isinstance(value, _MEMBERS)
    }
    lines = []
    for member, value in members.items():
        if value.__doc__:
            call = member if isinstance(value, property) else member + _signature(value)
            lines.append(f"- `{call}`: {' '.join(value.__doc__.split())}")
    yield "\n".join(lines)


_MEMBERS = (type(_described), classmethod, property)


def _signature(function: Callable[..., object]) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(bare))


def _markdown(docstring: str | None) -> str:
    """Its lists of arguments and attributes become lists; indented equations stay as they are."""
    paragraphs = inspect.cleandoc(docstring or "").split("\n\n")
    for i, paragraph in enumerate(paragraphs):
        if paragraph.startswith(("Args:", "Attributes:")):
            entries = paragraph.partition("\n")[2].replace("\n        ", " ")
            paragraphs[i] = re.sub(r"^ *([\w, ]+):", r"- `\1`:", entries, flags=re.MULTILINE)
    return "\n\n".join(paragraphs)


def page() -> str:
    return "\n\n".join(filter(None, [_HEAD.strip(), *commands(), *python_names()])) + "\n"


if __name__ == "__main__":
    sys.stdout.buffer.write(page().encode())
