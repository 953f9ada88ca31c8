"""The equations of docs/theory.md, one row at a time, for plain autograd to differentiate.

It shares no code with the package.
"""

import torch
import torch.nn.functional as F


def step(layer, p, x, h, c, mask):
    def product(name, operand):
        out = F.linear(operand, p[f"weight_{name}"])
        if layer.layer_norm:
            out = F.layer_norm(out, out.shape, p[f"norm_{name}"], eps=1e-5)
        return out + p[f"bias_{name}"] if layer.bias else out

    a, b = product("ih", x), product("hh", h * mask)
    if layer.mode == "LSTM":
        i, f, g, o = (a + b).chunk(4)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        shown = F.layer_norm(c, c.shape, p["norm_c"], p["norm_c_bias"]) if layer.layer_norm else c
        h = o.sigmoid() * shown.tanh()
        return (F.linear(h, p["weight_hr"]) if layer.proj_size else h), c
    if layer.mode == "GRU":
        r, z, _ = (a + b).sigmoid().chunk(3)
        inner = r * b.chunk(3)[2] if layer.reset_after else product("hh", r * h * mask).chunk(3)[2]
        return z * h + (1 - z) * (a.chunk(3)[2] + inner).tanh(), c
    return (a + b).relu() if layer.mode == "RNN_RELU" else (a + b).tanh(), c


def run_row(layer, p, x, h, c, mask, length, resets, reverse):
    outputs = [torch.zeros_like(h)] * len(x)
    for t in reversed(range(length)) if reverse else range(length):
        cut = t + 1 if reverse else t
        if cut < length and resets[cut]:
            h, c = torch.zeros_like(h), torch.zeros_like(c)
        h, c = step(layer, p, x[t], h, c, mask)
        outputs[t] = h
    return torch.stack(outputs), h, c


def run(layer, x, hx, lengths=None, resets=None):
    """A time-first layer's results. Dropout masks are drawn in the order in which rondel draws."""
    steps, rows, _ = x.shape
    lengths = [steps] * rows if lengths is None else lengths
    resets = torch.zeros(steps, rows, dtype=torch.bool) if resets is None else resets
    h0, c0 = hx if layer.mode == "LSTM" else (hx, hx)
    suffixes = ["", "_reverse"][: 1 + layer.bidirectional]
    hs, cs = [], []
    for k in range(layer.num_layers):
        dropped = F.dropout(x.contiguous(), layer.dropout, layer.training) if k else x
        own = []
        for suffix in (f"_l{k}{suffix}" for suffix in suffixes):
            p = {
                n.removesuffix(suffix): v for n, v in layer.named_parameters() if n.endswith(suffix)
            }
            p["weight_hh"] = F.dropout(p["weight_hh"], layer.weight_dropout, layer.training)
            own.append(p)
        masks = F.dropout(torch.ones_like(h0[: len(own)]), layer.recurrent_dropout, layer.training)
        ys = []
        for d, p in enumerate(own):
            i = k * len(own) + d
            done = [
                run_row(
                    layer,
                    p,
                    dropped[:, n],
                    h0[i, n],
                    c0[i, n],
                    masks[d, n],
                    lengths[n],
                    resets[:, n],
                    d,
                )
                for n in range(rows)
            ]
            y, h, c = map(torch.stack, zip(*done, strict=True))
            ys.append(y.transpose(0, 1))
            hs.append(h)
            cs.append(c)
        y = {"concat": torch.cat(ys, -1), "sum": sum(ys), "mean": sum(ys) / len(ys)}[layer.merge]
        x = y if not (k and layer.skip) else x + y if layer.skip == "add" else torch.cat([x, y], -1)
    return x, (torch.stack(hs), torch.stack(cs)) if layer.mode == "LSTM" else torch.stack(hs)
