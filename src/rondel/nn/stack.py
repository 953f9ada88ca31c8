"""What the three layers share: parameters, directions and the choice of a backend."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from rondel.backends import cudnn, dispatch, reference, selection
from rondel.backends.call import Call
from rondel.nn.accelerated import Accelerated, check_call, through_fx
from rondel.nn.arguments import Arguments, Lengths, read_arguments, write_results
from rondel.nn.depth import Depth, check_probability, check_wiring
from rondel.nn.frozen_call import frozen_call, is_guarded
from rondel.nn.recast import OPTIONS, acts_as_torch, options_beyond_torch
from rondel.nn.truncation import run_cut
from rondel.torch_private import (
    any_autocast_enabled,
    parameters_of,
    replace_weights,
    transformed,
    weight_names,
)
from rondel.tracing.structure import Tree

Device = torch.device | str | int | None
Run = Callable[[Call], Sequence[Tensor]]


class Stack(Depth, Accelerated, nn.RNNBase):
    """The base of the built-in layers. It is not a subclass of nn.LSTM, nn.GRU or nn.RNN, at which
    torch.compile splits its graph."""

    recurrent_dropout: float
    weight_dropout: float
    layer_norm: bool
    recompute: bool
    reset_after: bool

    def _build(
        self,
        mode: str,
        *sizes: float,
        device: Device,
        dtype: torch.dtype | None,
        **options: object,
    ) -> None:
        """Initialises the layer. `sizes` are RNNBase's arguments after `mode`."""
        self.__dict__.update(OPTIONS | options)
        _check_options(self)
        # On the meta device torch checks its arguments and draws no random numbers.
        nn.RNNBase.__init__(self, mode, *sizes, device="meta")  # type: ignore[misc, arg-type]
        weights: list[dict[str, nn.Parameter]] = []

        def add_cell(layer: int, reverse: bool, width: int) -> int:
            suffix = f"_l{layer}_reverse" if reverse else f"_l{layer}"
            weights.append({})
            for name, shape in self._shapes(width).items():
                empty = torch.empty(shape, device=device, dtype=dtype)
                weights[-1][name + suffix] = nn.Parameter(empty)
            return self.proj_size or self.hidden_size

        self._lay_out(add_cell)
        replace_weights(self, weights)
        self.reset_parameters()

    @property
    def output_size(self) -> int:
        """The number of features in the output."""
        return self._lay_out(lambda *cell: self.proj_size or self.hidden_size)

    @property
    def cell(self) -> str:
        """The backends' name for the cell."""
        return self.mode.lower() if self.reset_after else "gru_cho"

    def reset_parameters(self) -> None:
        """Draws the weights as torch does. Layer norms start as the identity."""
        bound = 1 / math.sqrt(self.hidden_size)
        for name, parameter in self.named_parameters():
            if parameter.is_meta:  # which has no values, and for which torch may import SymPy
                continue
            if "norm_" in name:
                nn.init.constant_(parameter, 0 if "norm_c_bias" in name else 1)
            else:
                nn.init.uniform_(parameter, -bound, bound)

    def flatten_parameters(self) -> None:
        """Lays the weights out for cuDNN where it may run them; elsewhere does nothing."""
        if not options_beyond_torch(self):
            super().flatten_parameters()

    def extra_repr(self) -> str:
        extra = (f", {name}={getattr(self, name)!r}" for name in options_beyond_torch(self))
        return super().extra_repr() + "".join(extra)

    def explain(
        self,
        input: Tensor | PackedSequence,
        hx: Tree = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> str:
        """Says which kernel a call with these arguments would run, and why."""
        weights = self._weights()
        arguments = read_arguments(self, weights[0][0], input, hx, lengths, resets)
        call = self._call(self._cells_of(0), arguments.x, arguments, weights, False)
        return selection.describe(arguments.x, call, self._plain(arguments))

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tree = None,
        *,
        lengths: Lengths | None = None,
        resets: Tensor | None = None,
    ) -> tuple[Tree, Tree]:
        """Returns the output and the final state, shaped as torch's layer shapes them.

        Args:
            input: A tensor or a `PackedSequence`, as for torch's layer.
            hx: The initial state, which is zeros by default.
            lengths: Each sequence's number of time steps, in any order, zeros allowed. Outputs past
                its end are 0, and its final state is the one at that end.
            resets: A boolean for each frame. True zeroes the sequence's state, in every layer,
                between the frame before and this one.
        """
        if isinstance(input, torch.fx.Proxy):
            return through_fx(self, input, hx, lengths=lengths, resets=resets)
        if self._packed and is_guarded(self._packed):
            return frozen_call(Stack.forward, self, input, hx, lengths=lengths, resets=resets)
        weights = self._weights()
        check_call(self, weights[0][0])
        arguments = read_arguments(self, weights[0][0], input, hx, lengths, resets)
        if selection.torch_serves(arguments.x) and self._plain(arguments) and not transformed():
            y, *state = self._run_torch(arguments, weights)
        else:
            y, *state = self._run(arguments, weights)
        return write_results(self, input, y, state)

    def _truncated(
        self, x: Tensor, state: Tree, lengths: Tensor | None, window: int
    ) -> tuple[Tensor, Tree]:
        weights = self._weights()
        arguments = read_arguments(self, weights[0][0], x, state, lengths, None)
        y, *final = self._run(arguments, weights, functools.partial(run_cut, length=window))
        return write_results(self, x, y, final)

    def _weights(self) -> list[list[Tensor]]:
        """Returns each cell's weights. A call reads them once, as pruning and parametrisations
        compute them."""
        parameters = parameters_of(self)
        return [
            [parameters[n] if n in parameters else getattr(self, n) for n in ns]
            for ns in weight_names(self)
        ]

    def _plain(self, arguments: Arguments) -> bool:
        """Returns whether one call of torch's operator can do the same."""
        if torch.jit.is_tracing():
            return arguments.lengths is None and arguments.resets is None and acts_as_torch(self)
        steps = len(arguments.x if arguments.batch_sizes is None else arguments.batch_sizes)
        return steps <= cudnn.MOST_STEPS and acts_as_torch(self)

    def _run_torch(self, arguments: Arguments, weights: list[list[Tensor]]) -> Sequence[Tensor]:
        """Runs torch's operator. Autocast would run cuDNN in float16 even where bfloat16 was asked
        for, and without a scaled loss the gradients would underflow. So then the layer keeps its
        own dtype."""
        device, dropout = arguments.x.device.type, self.dropout if self.training else 0.0
        layers = cudnn.Layers(
            self.cell, weights, self.bias, self.bidirectional, dropout, self.training
        )
        x, state, *steps = arguments
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != torch.float16:
            x, *state = (tensor.to(weights[0][0].dtype) for tensor in (x, *state))
            with torch.autocast(device, enabled=False):
                return self._run_torch(arguments._replace(x=x, state=state), weights)
        results = cudnn.run_layers(layers, x, state, *steps)
        if torch.jit.is_tracing() or (dropout and self.num_layers > 1):  # whose masks are torch's
            return results

        def again(inputs: Sequence[Tensor]) -> list[Tensor]:
            rest = iter(inputs[1 + len(state) :])
            same = arguments._replace(x=inputs[0], state=list(inputs[1 : 1 + len(state)]))
            regrouped = [[next(rest) for _ in direction] for direction in weights]
            return self._run(same, regrouped, lambda call: reference.forward(call)[0])

        flat = [weight for direction in weights for weight in direction]
        return cudnn.twice_differentiable(results, [x, *state, *flat], again)

    def _run(
        self, arguments: Arguments, weights: list[list[Tensor]], run: Run | None = None
    ) -> list[Tensor]:
        """Returns the output and the final state's parts. `run` stands in for the backend."""
        dtype = weights[0][0].dtype

        def run_layer(cells: slice, x: Tensor) -> tuple[Tensor, list[Tensor]]:
            call = self._call(cells, x, arguments, weights, self.training)
            if self._packed and not run:
                y, *final = self._packed.run(call, cells.start)
            else:
                y, *final = (run or dispatch.run)(call)
            return y, final

        results = self._through_layers(arguments.x, run_layer, _concatenated)
        return [result if result.dtype == dtype else result.to(dtype) for result in results]

    def _call(
        self,
        cells: slice,
        x: Tensor,
        arguments: Arguments,
        weights: list[list[Tensor]],
        training: bool,
    ) -> Call:
        state = (
            arguments.state if self.num_layers == 1 else [part[cells] for part in arguments.state]
        )
        inputs = [x, *state]
        for weight_ih, weight_hh, *others in weights[cells]:
            if training and self.weight_dropout:
                weight_hh = F.dropout(weight_hh, self.weight_dropout)
            inputs += [weight_ih, weight_hh, *others]
        weight_dtype = inputs[-1].dtype
        dtype = torch.float64 if weight_dtype == torch.float64 else torch.float32
        precision = weight_dtype
        if any_autocast_enabled() and dtype == torch.float32:
            device = "cuda" if x.is_cuda else "cpu"
            precision = (
                torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else precision
            )
        inputs = [tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in inputs]
        masks = None
        if training and self.recurrent_dropout:
            masks = F.dropout(inputs[0].new_ones(state[0].shape), self.recurrent_dropout)
        names = " ".join(weight_names(self)[0]).replace("_l0", "")
        return Call(
            inputs,
            arguments.lengths,
            arguments.batch_sizes,
            arguments.resets,
            masks,
            self.cell,
            names,
            self.recompute,
            precision,
        )

    def _shapes(self, width: int) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of one direction's parameters: torch's, in its order, and then the
        norms."""
        hidden = self.hidden_size
        gates = {"LSTM": 4, "GRU": 3}.get(self.mode, 1) * hidden
        shapes: dict[str, tuple[int, ...]] = {
            "weight_ih": (gates, width),
            "weight_hh": (gates, self.proj_size or hidden),
        }
        if self.bias:
            shapes |= {"bias_ih": (gates,), "bias_hh": (gates,)}
        if self.proj_size:
            shapes |= {"weight_hr": (self.proj_size, hidden)}
        if self.layer_norm:
            shapes |= {"norm_ih": (gates,), "norm_hh": (gates,)}
        if self.layer_norm and self.mode == "LSTM":
            shapes |= {"norm_c": (hidden,), "norm_c_bias": (hidden,)}
        return shapes


def _concatenated(finals: list[list[Tensor]]) -> Iterable[Tensor]:
    return finals[0] if len(finals) == 1 else map(torch.cat, zip(*finals, strict=True))


def _check_options(layer: Stack) -> None:
    check_wiring(layer.skip, layer.merge)
    for name in ("recurrent_dropout", "weight_dropout"):
        check_probability(name, getattr(layer, name))
    if layer.layer_norm and not layer.reset_after:
        raise ValueError(
            "layer_norm=True cannot go with reset_after=False: the norm spans all gates of one "
            "recurrent matmul, and Cho's form has two"
        )
