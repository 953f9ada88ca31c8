"""Types for stored values, whose ranges msgspec checks, so that damage shows on loading."""

from typing import Annotated, Any

import msgspec

from rondel.errors import FormatError

Count = Annotated[int, msgspec.Meta(ge=0, le=10**15)]
Size = Annotated[int, msgspec.Meta(ge=1, le=10**9)]
Step = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]
Number = Annotated[float, msgspec.Meta(ge=-1e308, le=1e308)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e300)]
Scale = Annotated[float, msgspec.Meta(gt=0, le=1e308)]
Name = Annotated[str, msgspec.Meta(min_length=1)]


def converted(stored: object, kind: Any) -> Any:
    """Converts stored JSON to the type `kind`, or raises a FormatError."""
    try:
        return msgspec.convert(stored, kind)
    except msgspec.ValidationError as error:
        # msgspec also wraps any TypeError or ValueError of a `__post_init__`.
        if error.__cause__ and not isinstance(error.__cause__, FormatError):
            raise error.__cause__ from None
        raise FormatError(error) from None


def check_sizes(what: str, *sizes: int) -> None:
    if len(set(sizes)) > 1:
        raise FormatError(f"its {what} differ in number")
