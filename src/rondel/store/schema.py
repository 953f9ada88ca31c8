"""Types for stored values, whose ranges msgspec checks, so that damage shows on loading."""

from typing import Annotated

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0, le=10**15)]
Size = Annotated[int, msgspec.Meta(ge=1, le=10**9)]
Step = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]
Number = Annotated[float, msgspec.Meta(ge=-1e308, le=1e308)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e300)]
Scale = Annotated[float, msgspec.Meta(gt=0, le=1e308)]
Name = Annotated[str, msgspec.Meta(min_length=1)]


def check_sizes(what: str, *sizes: int) -> None:
    if len(set(sizes)) > 1:
        raise ValueError(f"its {what} differ in number")
