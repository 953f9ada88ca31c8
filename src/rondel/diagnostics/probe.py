"""A layer, an input and a loss, taken through time step by step on the reference backend."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from rondel.diagnostics.activity import Activity, Array, summarise
from rondel.engine import Call, reference
from rondel.engine.cells import Named
from rondel.nn.arguments import Lengths, read_arguments, write_results
from rondel.nn.snapshot import snapshot
from rondel.nn.truncation import run_cut

_FADED = 0.01


class Flow(NamedTuple):
    """How much of one step's gradient reaches the states before it.

    Attributes:
        norms: [layers, T], the norm of the state's gradient at each distance, as a mean over the
            rows that reach so far; NaN where none does.
        horizons: [layers], the distance from which it stays under 1% of its value at distance 0;
            infinite if it does not fall so far.
    """

    norms: Array
    horizons: Array


class Probe:
    """Diagnostics of a rondel or torch.nn layer on one batch.

    `loss(output, state)` gets what the layer returns, and gives a scalar; `activity` needs none.
    The probe works on a float64 copy of the layer in eval mode, and leaves the layer as it was.
    In its results a "layer" is one direction of one layer, and time comes before the batch.
    """

    def __init__(
        self,
        layer: nn.Module,
        input: Tensor,
        loss: Callable[[Tensor, Any], Tensor] | None = None,
        *,
        hx: Any = None,
        lengths: Lengths | None = None,
    ) -> None:
        if isinstance(input, PackedSequence):
            raise TypeError("input: expected a padded tensor with lengths=, got a PackedSequence")
        self._layer, self._input, self._loss = snapshot(layer, torch.float64), input, loss
        given = read_arguments(self._layer, next(layer.parameters()), input, hx, lengths, None)
        x, *state = (own.detach().to("cpu", torch.float64) for own in (given.x, *given.state))
        ends = torch.full(x.shape[1:2], len(x)) if given.lengths is None else given.lengths.cpu()
        if not ends.numel() or not 0 <= ends.min() <= ends.max() <= len(x) or not ends.any():
            raise ValueError(f"expected at least one step, and lengths from 0 to {len(x)}")
        self._given = given._replace(x=x, state=state, lengths=ends)
        self._live = torch.arange(len(x))[:, None] < ends
        self._directions = 1 + bool(self._layer.bidirectional)

    def activity(self) -> Activity:
        """States and gates at every step."""
        values: dict[str, Array] = {}
        count = self._layer.num_layers * self._directions

        def keep(index: int, moment: reference.Moment) -> None:
            named = dict(zip(("hidden", "cell"), moment.state, strict=False)) | moment.step.gates
            for name, value in named.items():
                if name not in values:
                    values[name] = np.zeros((count, len(self._live), *value.shape), np.float32)
                values[name][index, moment.t] = value.where(moment.live, 0).numpy()

        with torch.no_grad():
            self._unroll(self._given.x, keep)
        bounded = self._layer.cell != "rnn_relu" and not self._layer.proj_size
        return summarise(values, self._live.numpy(), bounded)

    def gradient_flow(self) -> Flow:
        """Follows the gradient that enters at the last step which the loss reads, in each row.

        A reverse direction is followed from the first such step.
        """
        dy, *d_final = self._recorded[2]
        steps, ends = len(dy), self._live.sum(0)
        times, norms = torch.arange(steps)[:, None], np.full((len(d_final[0]), steps), np.nan)
        for reverse in range(self._directions):
            own = (torch.arange(len(norms)) % self._directions == reverse)[:, None, None]
            finals = [part * own for part in d_final]
            edge = times == (0 * ends if reverse else ends - 1)
            read = (dy.any(-1) | edge & torch.cat(finals, -1).any(-1).any(0)) & self._live
            origin = times.where(read, steps).amin(0) if reverse else times.where(read, -1).amax(0)
            distances = times - origin if reverse else origin - times
            grads = self._state_gradients([dy * (distances == 0)[..., None], *finals])
            reached = (distances >= 0) & self._live & read.any(0)
            counts = distances[reached].bincount(minlength=steps)
            for index in range(reverse, len(norms), self._directions):
                sizes = torch.stack([torch.cat(parts, -1).norm(dim=-1) for parts in grads[index]])
                sums = distances[reached].bincount(sizes[reached], minlength=steps)
                norms[index] = (sums / counts).numpy()
        return Flow(norms, np.array([_horizon(own) for own in norms]))

    def contributions(self, norms: bool = False) -> dict[str, Array]:
        """Each step's share [T, ...] of the gradient of each W_x and W_h, by the parameter's name.

        They sum to the gradient. With `norms`, only each share's norm [T], which needs no memory.
        """
        moments, found = self._recorded[0], {}
        for index, d_states in enumerate(self._state_gradients(self._recorded[2])):
            names = self._layer._all_weights[index][:2]
            for moment, d_state in zip(moments[index], d_states, strict=True):
                grads: Named = {}
                with torch.no_grad():
                    moment.step.back([d.where(moment.live, 0) for d in d_state], grads)
                for name, share in zip(
                    names, (grads["weight_ih"], grads["weight_hh"]), strict=True
                ):
                    share = share.norm() if norms else share
                    if name not in found:
                        found[name] = np.empty((len(d_states), *share.shape))
                    found[name][moment.t] = share.numpy()
        return found

    def truncation_error(self, window: int) -> float:
        """‖truncated − full‖ / ‖full‖ for the gradient of all the layer's parameters, when the
        state's gradient is cut after every `window` steps."""
        if window < 1:
            raise ValueError(f"window: expected at least 1, got {window}")
        full = self._full_gradient
        return float((self._gradient(window) - full).norm() / full.norm().clamp(min=1e-300))

    @functools.cached_property
    def _full_gradient(self) -> Tensor:
        return self._gradient(len(self._live))

    @torch.enable_grad()
    def _gradient(self, window: int) -> Tensor:
        weights = [[w.float().requires_grad_() for w in own] for own in self._layer._weights()]
        outputs = self._layer._run(self._given, weights, functools.partial(run_cut, length=window))
        leaves, d_outputs = [w for own in weights for w in own], self._recorded[2]
        grads = torch.autograd.grad(outputs, leaves, [d.float() for d in d_outputs])
        return torch.cat([grad.flatten() for grad in grads]).double()

    def _unroll(self, x: Tensor, watch: Callable[[int, reference.Moment], None]) -> list[Tensor]:
        indices = iter(range(self._layer.num_layers * self._directions))

        def steps(call: Call, direction: int) -> Iterator[reference.Moment]:
            index = next(indices)
            for moment in reference.unroll(call, direction):
                watch(index, moment)
                yield moment

        given, weights = self._given._replace(x=x), self._layer._weights()
        return self._layer._run(given, weights, lambda c: reference.forward(c, steps=steps)[0])

    @functools.cached_property
    @torch.enable_grad()
    def _recorded(self) -> tuple[list[list[reference.Moment]], list[Tensor], Sequence[Tensor]]:
        """Each layer's steps in time order, [y, *final state], and the loss's gradients."""
        if self._loss is None:
            raise ValueError("gradients need a loss: give Probe a function of (output, state)")
        moments: list[list[reference.Moment]] = [[] for _ in self._layer._all_weights]
        outputs = self._unroll(
            self._given.x.clone().requires_grad_(), lambda i, moment: moments[i].append(moment)
        )
        leaves = [own.detach().requires_grad_() for own in outputs]
        y, *final = (own.to(self._input, copy=True) for own in leaves)
        loss = self._loss(*write_results(self._layer, self._input, y, final))
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise ValueError("loss: expected one number that depends on the output or the state")
        grads = torch.autograd.grad(loss, leaves, materialize_grads=True)
        in_order = [sorted(own, key=lambda moment: moment.t) for own in moments]
        return in_order, outputs, [grad.detach() for grad in grads]

    def _state_gradients(self, d_outputs: Sequence[Tensor]) -> list[list[list[Tensor]]]:
        """For each layer and step, the whole gradient of each part of the state after the step."""
        moments, outputs, _ = self._recorded
        states = [part for own in moments for moment in own for part in moment.state]
        grads = iter(torch.autograd.grad(outputs, states, d_outputs, retain_graph=True))
        return [[[next(grads) for _ in moment.state] for moment in own] for own in moments]


def _horizon(norms: Array) -> float:
    known = norms[~np.isnan(norms)]
    if not len(known) or known[-1] > _FADED * known[0]:
        return np.inf
    return float(np.flatnonzero(known > _FADED * known[0]).max(initial=-1) + 1)
