"""A step's calls of torch's functions, in a form that can be compared and run again.

Tensors have numbers. An argument is None, an int, or a tuple that starts with a tag.
"""

from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# They are followed by a tensor's number, the place of a float among the step's, a value, and how
# many times the batch size it is. The type of a container, or `slice`, is followed by its members.
TENSOR, FLOAT, CONSTANT, SIZE = "tensor", "float", "constant", "size"
Argument = Any
CPU = torch.device("cpu")


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Argument, ...]
    kwargs: tuple[tuple[str, Argument], ...]
    reads: tuple[int, ...]
    results: tuple[int | None, ...]  # one, or those of a tuple or a list
    differentiated: bool
    changes: int | None = None  # the tensor that it writes into

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")

    def values_read(self) -> tuple[int, ...]:
        """Returns the tensors of which it takes more than the shape and the type."""
        if self.name in ("type_as", "to"):
            return self.reads[:1]
        return self.reads[1:] if self.name.startswith("new_") else self.reads

    def with_arguments(self, change: Callable[[Argument], Argument]) -> "Call":
        """Changes each argument that is no container, in order."""

        def changed(x: Argument) -> Argument:
            is_container = type(x) is tuple and isinstance(x[0], type)
            return (x[0], *map(changed, x[1:])) if is_container else change(x)

        args = tuple(map(changed, self.args))
        return self._replace(args=args, kwargs=tuple((key, changed(x)) for key, x in self.kwargs))

    def on_cpu(self, device: torch.device) -> "Call":
        """Returns the call with the CPU in place of each argument that names the device."""
        names = (device, torch.device(device.type), str(device), device.type)
        named = [(CONSTANT, name, type(name)) for name in names]
        return self.with_arguments(lambda x: (CONSTANT, CPU, torch.device) if x in named else x)


def run(
    calls: Iterable[Call],
    tensors: MutableMapping[int, Tensor],
    floats: Sequence[float] | Mapping[int, float],
    batch: int = 0,
) -> None:
    """Adds their results to the tensors."""

    def value(x: Argument) -> Any:
        if type(x) is not tuple:
            return x
        if (tag := x[0]) is TENSOR:
            return tensors[x[1]]
        if type(tag) is str:
            return floats[x[1]] if tag is FLOAT else x[1] * batch if tag is SIZE else x[1]
        members = list(map(value, x[1:]))
        return slice(*members) if tag is slice else tag(members)

    for call in calls:
        args, kwargs = map(value, call.args), {key: value(x) for key, x in call.kwargs}
        if call.differentiated or not torch.is_grad_enabled():
            result = call.function(*args, **kwargs)
        else:
            with torch.no_grad():
                result = call.function(*args, **kwargs)
        results = result if isinstance(result, tuple | list) else [result]
        tensors.update((k, x) for k, x in zip(call.results, results, strict=False) if k is not None)


def storage_of(x: Tensor) -> int:
    return x.untyped_storage().data_ptr() or -id(x)
