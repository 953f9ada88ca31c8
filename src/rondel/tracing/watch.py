"""Which torch functions a step calls, and with what. That decides whether a trace still holds.

A `Recording` runs a step. A `Replay` runs only the cell's Python: it checks each call against the
recording and answers it from there, so it costs the same whatever the sizes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rondel.tracing.example import Example
from rondel.tracing.structure import StepResult

Token = object
Function = Callable[..., Any]  # any of torch's


class _Mismatch(BaseException):
    """The step has left the recording."""


class _Watch(TorchFunctionMode):
    """Tensors have numbers. Those that the step neither got nor made are its *leaves*, such as
    parameters, and are numbered from -1 down."""

    def __init__(self, numbers: dict[int, int]) -> None:
        super().__init__()
        self.leaves: list[Tensor] = []
        self._numbers = numbers

    def _call(
        self, function: Function, args: Sequence[object], kwargs: dict[str, object] | None
    ) -> list[Token]:
        tokens: list[Token] = [function, torch.is_grad_enabled()]
        self._describe(args, tokens)
        if kwargs:
            tokens += kwargs
            self._describe(list(kwargs.values()), tokens)
        return tokens

    def _describe(self, items: Sequence[object], tokens: list[Token]) -> None:
        for item in items:
            if isinstance(item, Tensor):
                number = self._numbers.get(id(item))
                if number is None:
                    self.leaves.append(item)
                    number = self._numbers[id(item)] = -len(self.leaves)
                    tokens += (type(item), item.shape, item.dtype, item.is_cpu, item.requires_grad)
                tokens += (Tensor, number)
            elif isinstance(item, tuple | list):
                tokens += (isinstance(item, list), len(item))
                self._describe(item, tokens)
            elif isinstance(item, slice):
                tokens.append(slice)
                self._describe((item.start, item.stop, item.step), tokens)
            else:
                tokens.append(
                    (item.shape, item.tobytes()) if isinstance(item, np.ndarray) else item
                )

    def _ending(self, result: StepResult) -> list[Token]:
        tokens: list[Token] = [result.output_structure, result.state_structure]
        self._describe(result.outputs + result.state, tokens)
        return tokens


class Recording(_Watch):
    def __init__(self, given: Sequence[Tensor]) -> None:
        super().__init__({id(tensor): k for k, tensor in enumerate(given)})
        self.calls: list[list[Token]] = []
        self.shapes: list[int] = []  # of the results
        self._tensors, self._given = list(given), len(given)  # which also keeps their ids taken
        self._answers: list[object] = []

    def run(self, example: Example) -> StepResult:
        step = example.step(self._tensors[: self._given])
        with self:
            result = step()
        self.calls.append(self._ending(result))
        self.shapes = [n for x in result.outputs + result.state for n in (x.dim(), *x.shape)]
        return result

    @property
    def tokens(self) -> list[Token]:
        return [token for call in (*self.calls, self.shapes) for token in call]

    def execute(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        return function(*args, **kwargs)

    def __torch_function__(
        self,
        function: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        self.calls.append(self._call(function, args, kwargs))
        answer = self.execute(function, args, kwargs or {})
        if function is Tensor.contiguous and answer is args[0]:  # as it may be for one row only
            answer = args[0].view_as(args[0])
        for item in answer if isinstance(answer, tuple | list) else [answer]:
            if isinstance(item, Tensor) and id(item) not in self._numbers:
                self._numbers[id(item)] = len(self._tensors)
                self._tensors.append(item)
        self._answers.append(answer)
        return answer


class Script:
    """A recording without its data: each tensor has a stand-in that takes no memory."""

    def __init__(self, recording: Recording) -> None:
        stand_ins = {
            id(x): torch.empty((), dtype=x.dtype, device="cpu").expand(x.shape)
            for x in (*recording._tensors, *recording.leaves)
        }

        def replaced(answer: object) -> object:
            if isinstance(answer, tuple | list) and not isinstance(answer, torch.Size):
                return type(answer)([replaced(item) for item in answer])
            return stand_ins[id(answer)] if isinstance(answer, Tensor) else answer

        self.calls, self.answers = recording.calls, list(map(replaced, recording._answers))
        self.given = [stand_ins[id(x)] for x in recording._tensors[: recording._given]]
        self.numbers = {id(stand_ins[key]): n for key, n in recording._numbers.items()}
        self._stand_ins = stand_ins  # which keeps their ids taken

    def replay(self, example: Example) -> list[Tensor] | None:
        """The step's leaves, if it does just what was recorded."""
        watch, step = _Replay(self), example.step(self.given)
        try:
            with watch:
                result = step()
            return watch.leaves if [watch._ending(result)] == self.calls[watch.position :] else None
        except (_Mismatch, Exception):
            return None


class _Replay(_Watch):
    def __init__(self, script: Script) -> None:
        super().__init__(script.numbers.copy())
        self._script, self.position = script, 0

    def __torch_function__(
        self,
        function: Function,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if function is torch._C._set_grad_enabled:  # even after a mismatch, to restore the mode
            function(*args)
        if self._call(function, args, kwargs) != self._script.calls[self.position]:
            raise _Mismatch
        answer = self._script.answers[self.position]
        self.position += 1
        return list(answer) if type(answer) is list else answer


def follows_rows(
    two: Sequence[Token], three: Sequence[Token], found: Sequence[Token], rows: int
) -> bool:
    """Whether the tokens of a step on `rows` rows are what those on two and three rows predict."""
    return len(two) == len(three) == len(found) and all(
        own == (a + (b - a) * (rows - 2) if type(a) is int and type(b) is int else a)
        for a, b, own in zip(two, three, found, strict=True)
    )
