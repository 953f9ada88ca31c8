"""One step of each cell, and its derivative, as in docs/theory.md.

A cell maps an input [N, D] and a state to a `Step`. Its `back` takes the gradient of the new
state, puts the step's contribution to each parameter's gradient in `grads`, and returns the
gradients of the input and of the old state. `mask` is the recurrent dropout, or 1.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

Named = dict[str, Tensor]
State = Sequence[Tensor]
Mask = Tensor | int
Back = Callable[[Tensor, Named], Tensor]


class Step(NamedTuple):
    state: State
    gates: Named
    back: Callable[[State, Named], tuple[Tensor, State]]


def norm(p: Named, gain: str, bias: str, x: Tensor) -> tuple[Tensor, Back]:
    """Returns LN(x) ⊙ gain + bias. Without the gain there is no norm, and without the bias no
    sum."""
    out = x
    if gain in p:
        centred = x - x.mean(-1, keepdim=True)
        scale = (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        unit = centred * scale
        out = unit * p[gain]

    def back(d: Tensor, grads: Named) -> Tensor:
        if bias in p:
            grads[bias] = d.sum(0)
        if gain not in p:
            return d
        grads[gain] = (d * unit).sum(0)
        d = d * p[gain]
        return (d - d.mean(-1, keepdim=True) - unit * (d * unit).mean(-1, keepdim=True)) * scale

    return out + p[bias] if bias in p else out, back


def affine(p: Named, name: str, x: Tensor) -> tuple[Tensor, Back]:
    """Returns x Wᵀ + b for `name` "ih", "hh" or "hr", with a layer norm between them if there is
    one."""
    weight = p[f"weight_{name}"]
    out, norm_back = norm(p, f"norm_{name}", f"bias_{name}", x @ weight.T)

    def back(d: Tensor, grads: Named) -> Tensor:
        d = norm_back(d, grads)
        grads[f"weight_{name}"] = d.T @ x
        return d @ weight

    return out, back


def elman(p: Named, x: Tensor, state: State, mask: Mask, relu: bool) -> Step:
    a, a_back = affine(p, "ih", x)
    b, b_back = affine(p, "hh", state[0] * mask)
    h = (a + b).relu() if relu else (a + b).tanh()

    def back(d_state: State, grads: Named) -> tuple[Tensor, State]:
        d = d_state[0] * (h > 0 if relu else 1 - h * h)
        return a_back(d, grads), [b_back(d, grads) * mask]

    return Step([h], {}, back)


def lstm(p: Named, x: Tensor, state: State, mask: Mask) -> Step:
    h_old, c_old = state
    a, a_back = affine(p, "ih", x)
    b, b_back = affine(p, "hh", h_old * mask)
    i, f, g, o = (a + b).chunk(4, -1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = f * c_old + i * g
    shown, shown_back = norm(p, "norm_c", "norm_c_bias", c)
    tanh_c = shown.tanh()
    h = o * tanh_c
    if "weight_hr" in p:
        h, projection_back = affine(p, "hr", h)

    def back(d_state: State, grads: Named) -> tuple[Tensor, State]:
        dh, dc = d_state
        if "weight_hr" in p:
            dh = projection_back(dh, grads)
        dc = dc + shown_back(dh * o * (1 - tanh_c * tanh_c), grads)
        di, df = dc * g * i * (1 - i), dc * c_old * f * (1 - f)
        dg, do = dc * i * (1 - g * g), dh * tanh_c * o * (1 - o)
        d = torch.cat([di, df, dg, do], -1)
        return a_back(d, grads), [b_back(d, grads) * mask, dc * f]

    return Step([h, c], {"input": i, "forget": f, "candidate": g, "output": o}, back)


def gru(p: Named, x: Tensor, state: State, mask: Mask) -> Step:
    """Takes a step in PyTorch's form: r multiplies the recurrent matmul."""
    (h_old,) = state
    a, a_back = affine(p, "ih", x)
    b, b_back = affine(p, "hh", h_old * mask)
    (a_r, a_z, a_n), (b_r, b_z, b_n) = a.chunk(3, -1), b.chunk(3, -1)
    r, z = (a_r + b_r).sigmoid(), (a_z + b_z).sigmoid()
    n = (a_n + r * b_n).tanh()
    h = z * h_old + (1 - z) * n

    def back(d_state: State, grads: Named) -> tuple[Tensor, State]:
        (dh,) = d_state
        dn, dz = dh * (1 - z) * (1 - n * n), dh * (h_old - n) * z * (1 - z)
        dr = dn * b_n * r * (1 - r)
        dx = a_back(torch.cat([dr, dz, dn], -1), grads)
        return dx, [dh * z + b_back(torch.cat([dr, dz, dn * r], -1), grads) * mask]

    return Step([h], {"reset": r, "update": z, "candidate": n}, back)


def gru_cho(p: Named, x: Tensor, state: State, mask: Mask) -> Step:
    """Takes a step in Cho's form: r multiplies the state, so n needs a second matmul."""
    (h_old,) = state
    cut = 2 * h_old.shape[-1]
    a, a_back = affine(p, "ih", x)
    b, b_back = affine({name: value[:cut] for name, value in p.items()}, "hh", h_old * mask)
    r, z = (a[:, :cut] + b).sigmoid().chunk(2, -1)
    e, e_back = affine({name: value[cut:] for name, value in p.items()}, "hh", r * h_old * mask)
    n = (a[:, cut:] + e).tanh()
    h = z * h_old + (1 - z) * n

    def back(d_state: State, grads: Named) -> tuple[Tensor, State]:
        (dh,) = d_state
        first: Named = {}
        second: Named = {}
        dn, dz = dh * (1 - z) * (1 - n * n), dh * (h_old - n) * z * (1 - z)
        d_reset = e_back(dn, second) * mask  # of r ⊙ h
        dr = d_reset * h_old * r * (1 - r)
        dh_old = dh * z + d_reset * r + b_back(torch.cat([dr, dz], -1), first) * mask
        grads.update({name: torch.cat([first[name], second[name]]) for name in first})
        return a_back(torch.cat([dr, dz, dn], -1), grads), [dh_old]

    return Step([h], {"reset": r, "update": z, "candidate": n}, back)


CELLS: dict[str, Callable[[Named, Tensor, State, Mask], Step]] = {
    "rnn_tanh": partial(elman, relu=False),
    "rnn_relu": partial(elman, relu=True),
    "lstm": lstm,
    "gru": gru,
    "gru_cho": gru_cho,
}
