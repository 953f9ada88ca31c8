"""Beam search, for a batch of inputs at once. A beam of one is greedy search."""

import torch
from torch import Tensor

from rondel.store.vocabulary import UNKNOWN
from rondel.tasks.seq2seq.decoder import STOP, Context, Decoder
from rondel.tracing.structure import Tree, flatten


def search(
    network: Decoder, context: Context, initial: Tree, limits: Tensor, beam: int, penalty: float
) -> list[list[int]]:
    """Returns, for each input the output with the highest log-probability / length^penalty, of at
    most its limit of tokens. An output that has ended keeps its place in the beam while it is among
    the likeliest, and an input leaves the batch when all of its own have ended."""
    device, finished = context.first.device, {}
    inputs, limits = torch.arange(len(limits), device=device), limits.to(device)
    spread = inputs.repeat_interleave(beam)
    x, state = context.first[spread], _rows([initial, None], spread)
    scores = torch.full((len(inputs), beam), -torch.inf, device=device)
    scores[:, 0] = 0
    tokens = inputs.new_zeros(len(inputs), beam, 0)
    ended = torch.zeros_like(scores, dtype=torch.bool)
    best = torch.full_like(scores[:, 0], -torch.inf)
    while len(inputs):
        step = tokens.shape[-1]
        y, state, _ = network.decode(x[None], context, state)
        logs = network.head(y[0]).float().log_softmax(-1).unflatten(0, (-1, beam))
        logs[..., [UNKNOWN, STOP] if step == 0 else UNKNOWN] = -torch.inf
        stopping = logs[..., STOP].masked_fill(ended, 0)
        logs[ended | (limits <= step)[:, None]] = -torch.inf
        logs[..., STOP] = stopping
        scores, places = (scores[..., None] + logs).flatten(1).topk(beam)
        parents, fresh = places // logs.shape[-1], places % logs.shape[-1]
        tokens = torch.cat([tokens.take_along_dim(parents[..., None], 1), fresh[..., None]], -1)

        ending = (fresh == STOP) & ~ended.gather(1, parents)
        values, which = (scores / (step + 1) ** penalty).masked_fill(~ending, -torch.inf).max(1)
        for i in (values > best).nonzero()[:, 0].tolist():
            finished[int(inputs[i])] = tokens[i, which[i], :-1].tolist()
        best, ended = best.maximum(values), (fresh == STOP) | ~(scores > -torch.inf)

        going = (~ended.all(1)).nonzero()[:, 0]
        if len(going) < len(inputs):
            context = context.take(going)
            inputs, limits, scores, tokens, ended, best = (
                part[going] for part in (inputs, limits, scores, tokens, ended, best)
            )
        state = _rows(state, (going[:, None] * beam + parents[going]).flatten())
        x = network.embed(fresh[going].flatten())
    return [finished.get(i, []) for i in range(len(spread) // beam)]


def _rows(state: Tree, rows: Tensor) -> Tree:
    parts, structure = flatten(state)
    return structure.build([part if part is None else part[:, rows] for part in parts])
