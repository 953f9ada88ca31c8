"""Gives a command the flags that rondel.options lists."""

import inspect
import tomllib
import typing
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from rondel.errors import RondelError
from rondel.options import ONE_OR_SEVERAL, SPECS, TYPES, flag
from rondel.store.paths import existing
from rondel.task_list import TASKS, tasks_taking

Command = Callable[..., None]


class OnceEach(typer.core.TyperCommand):
    """Refuses a second value for a flag that takes one, which would replace the first unseen."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        counts = Counter(self.make_parser(ctx).parse_args(args=list(args))[2])
        for parameter, count in counts.items():
            if count > 1 and not parameter.multiple and not getattr(parameter, "is_flag", False):
                raise RondelError(
                    f"{parameter.opts[0]} takes one value, and was given {count} times"
                )
        return super().parse_args(ctx, args)


def with_options(*groups: str) -> Callable[[Command], Command]:
    """Gives a command the options of these groups in its `**options`."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        declared = [p for p in signature.parameters.values() if p.kind != p.VAR_KEYWORD]
        added = [_parameter(name) for name, spec in SPECS.items() if spec.group in groups]
        command.__signature__ = signature.replace(parameters=declared + added)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in declared + added}
        return command

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    spec, kind, metavar = SPECS[name], TYPES[name], None
    if typing.get_origin(kind) is Literal:  # checked with all other values, in one place
        kind, metavar = str, "|".join(typing.get_args(kind))
    elif name in ONE_OR_SEVERAL:
        kind = list[str]
    takers = tasks_taking(name)
    option = typer.Option(
        f"{flag(name)}/--no-{flag(name)[2:]}" if kind is bool else flag(name),
        help=spec.help + ("" if takers == list(TASKS) else f" ({', '.join(takers)})"),
        metavar=metavar,
        show_default=False,
        rich_help_panel=spec.group,
    )
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def with_config(flags: dict[str, object], config: Path | None) -> dict[str, Any]:
    """Returns the flags of a TOML file, under those of the command line."""
    passed = {name: value for name, value in flags.items() if value is not None}
    if config is None:
        return passed
    from rondel.data.text.decode import TextFile  # `sample` must run without its dependencies

    try:
        stored = tomllib.loads(TextFile(existing(config), None).read())
    except tomllib.TOMLDecodeError as error:
        raise RondelError(f"{config} is not TOML: {error}") from None
    if "from" in stored:  # which Python cannot have as a keyword
        stored["start_from"] = stored.pop("from")
    # Either of a pair on the command line replaces both in the file.
    pairs = [{"minutes", "epochs"}, {"resume", "overwrite"}]
    replaced = {name for pair in pairs if pair & passed.keys() for name in pair}
    return {n.replace("-", "_"): v for n, v in stored.items() if n not in replaced} | passed
