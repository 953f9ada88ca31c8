"""A cell of one's own, over time."""

import functools
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from rondel import engine
from rondel.engine import backends
from rondel.engine.cuda.tiling import device_of
from rondel.engine.loop import Timing, run_loop
from rondel.engine.packed import PackedWeights
from rondel.errors import RondelError, RondelWarning
from rondel.nn.accelerated import through_fx
from rondel.nn.arguments import Lengths
from rondel.nn.frozen_call import frozen_call, is_guarded, under_torch_compile
from rondel.nn.own_cells.cell_arguments import (
    CellCall,
    Sequences,
    default_state,
    needs_a_state,
    read_sequences,
    read_state,
)
from rondel.nn.own_cells.twins import TwinTracer
from rondel.tracing.explanation import explanation
from rondel.tracing.purity import keeping_the_seed
from rondel.tracing.refusal import CellFailed, MixesRows, Unfusable, callers_level
from rondel.tracing.structure import StepResult, Structure, Tree, flatten, read_result
from rondel.tracing.tracer import Found, Tracer, record_tape

# Takes a step of the loop, given the time and what runs that step with a cell.
Around = Callable[[int, Callable[..., StepResult]], StepResult]

_TAKES_APART = "takes its state apart, so zeros of its hidden_size do not serve"


class Recurrent(nn.Module):
    """The Python loop over `cell(frame, state, *constants)`, on fused kernels.

    The cell is any module. It returns its new state, whose first tensor is then the output, or
    (output, state). Its default state is `cell.initial_state(rows)`, or zeros of
    `cell.hidden_size`.

    Args:
        batch_first: Whether the input and the output have the rows before the steps.
        reverse: Takes each row from its last step to its first.
        strict: Raises where a cell cannot be fused. Otherwise it runs as the loop, with a warning.
    """

    _packed: PackedWeights | None = None

    def __init__(
        self,
        cell: nn.Module,
        *,
        batch_first: bool = False,
        reverse: bool = False,
        strict: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(cell, nn.Module):
            raise TypeError(f"cell: expected an instance of torch.nn.Module, got {cell!r}")
        self.cell, self.batch_first, self.reverse, self.strict = cell, batch_first, reverse, strict
        self._tracer = Tracer()
        self._warned: set[str] = set()

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}=True" for name in ("batch_first", "reverse", "strict") if getattr(self, name)
        )

    def forward(
        self,
        input: Tree,
        state: Tree = None,
        *constants: object,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tree, Tree]:
        """Returns the output of every step, and the final state.

        `input` is a tensor, a PackedSequence or a tuple of them. `constants` go to the cell at
        every step. `lengths` and `resets` mean what they mean for `rondel.LSTM`; a reset restores
        the default state.
        """
        if under_torch_compile():  # which would unroll the loop
            eager = torch.compiler.disable(Recurrent.forward)
            return eager(self, input, state, *constants, lengths=lengths, resets=resets)
        if isinstance(input, torch.fx.Proxy):
            return through_fx(self, input, state, *constants, lengths=lengths, resets=resets)
        if self._packed and is_guarded(self._packed):
            arguments = self, input, state, *constants
            return frozen_call(Recurrent.forward, *arguments, lengths=lengths, resets=resets)
        given = read_sequences(input, lengths, resets, self.batch_first)
        result = self._run(self._call(given, state, constants))
        outputs = list(map(given.like_input, result.outputs))
        return result.output_structure.build(outputs), result.state_structure.build(result.state)

    def explain(self, input: Tree, state: Tree = None, *constants: object) -> str:
        """What a call with these arguments would fuse and hoist, or why it would not."""
        call = self._call(read_sequences(input, None, None, self.batch_first), state, constants)
        if reason := _reason_for_loop(call):
            return f"loop: the cell is called at every step, as {reason}"
        try:
            fused = self._find_for_backend(call, _precision(call.inputs[0])).fused
        except Unfusable as refusal:
            return f"loop: {self._cannot_fuse(refusal)}"
        return explanation(fused, call.state[0])

    def _call(self, given: Sequences, state: Tree, constants: Sequence[object]) -> CellCall:
        needed = state is None or given.resets is not None
        default = default_state(self.cell, given.rows, given.inputs[0]) if needed else None
        if state is None and default is None:
            raise needs_a_state(self.cell, "has no hidden_size")
        parts, structure = read_state(default if state is None else state, given.rows)
        own_default, restart = callable(getattr(self.cell, "initial_state", None)), []
        if given.resets is not None and own_default:
            restart = read_state(default, given.rows)[0]
            if [part.shape for part in restart] != [part.shape for part in parts]:
                raise ValueError(
                    "state: a reset restores the cell's initial_state, which has other shapes"
                )
        leaves, rest = flatten(tuple(constants))
        whole = Structure(tuple, (given.structure, structure, *rest.children))
        timing = Timing(given.lengths, given.resets, self.reverse)
        return CellCall(
            given.inputs, parts, leaves, whole, restart, timing, state is None and not own_default
        )

    def _run(self, call: CellCall) -> StepResult:
        x = call.inputs[0]
        if (precision := _precision(x)) == torch.float32:
            return self._run_in(call, precision)
        with torch.autocast(x.device.type, enabled=False):  # as the built-in layers
            return self._run_in(_in_dtype_of(self.cell, call), precision)

    def _run_in(self, call: CellCall, precision: torch.dtype) -> StepResult:
        """Only a GPU's products take a lower precision."""
        if _reason_for_loop(call):
            return self._loop(call)
        try:
            fused, leaves, with_rows = self._find_for_backend(call, precision)
        except Unfusable as refusal:
            return self._refused(call, refusal)
        constants = [
            constant.movedim(axis, 0) if axis else constant
            for k, axis in with_rows
            if isinstance(constant := call.constants[k], Tensor)
        ]
        outputs, state = fused(
            leaves, call.inputs, call.state, constants, call.restart, call.timing, self._packed
        )
        return StepResult(outputs, state, fused.output_structure, fused.state_structure)

    def _find_for_backend(self, call: CellCall, precision: torch.dtype) -> Found:
        if backends.forced() != "cuda":
            return self._find(call)
        fused, leaves, with_rows = self._find(call, self._twin_tracer)
        device = call.state[0].device
        leaves = [x.to(device) for x in leaves]  # a cell may hold scalars and indices on the CPU
        return Found(fused.for_gpu(precision), leaves, with_rows)

    @functools.cached_property
    def _twin_tracer(self) -> Tracer:
        return TwinTracer()

    def _find(self, call: CellCall, tracer: Tracer | None = None) -> Found:
        if wrong := [part.dtype for part in call.state if part.dtype != torch.float32]:
            raise Unfusable(f"a part of its state is {wrong[0]}", "carry it as float32")
        return (tracer or self._tracer).find(call.example(self.cell), call.inputs[0].shape[1])

    def _refused(self, call: CellCall, refusal: Unfusable) -> StepResult:
        message = self._cannot_fuse(refusal)
        must_fuse = self.strict or backends.forced() in ("cpu", "cuda")
        if must_fuse and not isinstance(refusal, CellFailed):
            self._check_guess(call)
            raise RondelError(message) from None
        # First, as an error of the cell's own is the one to show.
        result = self._loop(call, mixing=isinstance(refusal, MixesRows))
        if must_fuse:
            raise RondelError(message) from None
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"{message}. It runs as a Python loop.", RondelWarning, callers_level())
        return result

    def _cannot_fuse(self, refusal: Unfusable) -> str:
        return f"{self.cell._get_name()} cannot be fused: {refusal}"

    def _check_guess(self, call: CellCall) -> None:
        """A cell that wants (h, c) would take the first two rows of one tensor for them."""
        if not call.guessed or torch.compiler.is_compiling() or not call.inputs[0].is_cpu:
            return
        try:
            with keeping_the_seed():
                record_tape(call.example(self.cell), 1)
        except Unfusable as refusal:
            if _takes_apart(refusal.__cause__):
                raise needs_a_state(self.cell, _TAKES_APART) from refusal.__cause__

    def _loop(
        self, call: CellCall, around: Around | None = None, mixing: bool = False
    ) -> StepResult:
        self._check_guess(call)
        last: list[StepResult] = []

        def step(
            t: int, frame: Sequence[Tensor], state: Sequence[Tensor]
        ) -> tuple[list[Tensor], list[Tensor]]:
            run = functools.partial(self._step, call, [*frame, *state])
            last[:] = [around(t, run) if around else run(self.cell)]
            return last[0].outputs, last[0].state

        outputs, state = run_loop(step, call.inputs, call.state, call.restart, call.timing, mixing)
        return last[0]._replace(outputs=outputs, state=state)

    def _step(self, call: CellCall, tensors: list[Tensor], cell: Callable[..., Tree]) -> StepResult:
        try:
            result = cell(*call.structure.build([*tensors, *call.constants]))
            return read_result(result, call.structure.children[1])
        except Exception as error:
            if not call.guessed or isinstance(self.cell, nn.RNNCellBase):
                raise
            if _takes_apart(error):
                raise needs_a_state(self.cell, _TAKES_APART) from error
            doubt = "had zeros of its hidden_size for a state, and may need another"
            error.add_note(str(needs_a_state(self.cell, doubt)))
            raise


def _takes_apart(error: BaseException | None) -> bool:
    return isinstance(error, IndexError) or (
        isinstance(error, ValueError) and "unpack" in str(error)
    )


def _reason_for_loop(call: CellCall) -> str | None:
    """Why the kernels do not serve, whatever the cell."""
    x, tensors = call.inputs[0], [*call.inputs, *call.state]
    floats = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    if backends.forced() == "reference":
        return "rondel.backend forces that"
    if engine.traced(tensors) or engine.transformed():
        return "torch is tracing or transforming the model"
    if on_gpu := backends.forced() == "cuda":
        device_of(x)  # which refuses any other device
    if not (x.is_cpu or on_gpu) or torch.float32 not in floats:
        dtype, place = (floats or [x.dtype])[-1], "a GPU" if on_gpu else "the CPU"
        reason = f"the kernels take float32 on {place}, not {dtype} on {x.device.type}"
        if backends.forced() != "auto":
            raise RuntimeError(f"the {backends.forced()} backend cannot serve: {reason}")
        return reason
    return None if all(tensor.numel() for tensor in tensors) else "the input is empty"


def _precision(x: Tensor) -> torch.dtype:
    """That of autocast, if it is on and the kernels would run."""
    ours = x.is_cpu or (x.is_cuda and backends.forced() == "cuda")
    if ours and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return torch.float32


def _in_dtype_of(cell: nn.Module, call: CellCall) -> CellCall:
    dtype = next(cell.parameters(), torch.empty(0)).dtype

    def cast(items: Sequence[Tree]) -> list[Tree]:
        return [
            x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x for x in items
        ]

    return call._replace(
        inputs=cast(call.inputs),
        state=cast(call.state),
        constants=cast(call.constants),
        restart=cast(call.restart),
    )
