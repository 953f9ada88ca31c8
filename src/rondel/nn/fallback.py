"""A plain layer on torch's own operator, which is cuDNN's on a GPU."""

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from rondel.engine.call import check_lengths
from rondel.nn.arguments import Arguments


def run_torch(layer: nn.RNNBase, given: Arguments, weights: list[list[Tensor]]) -> list[Tensor]:
    """Returns [y, *final state]."""
    if given.lengths is not None:
        return _run_ragged(layer, given, given.lengths, weights)
    operator = getattr(torch, layer.mode.lower())
    hx = given.state if layer.mode == "LSTM" else given.state[0]
    flat = [weight for direction in weights for weight in direction]
    # cuDNN has a backward only for a forward that it took for training.
    training = layer.training or (given.x.is_cuda and torch.is_grad_enabled())
    dropout = layer.dropout if layer.training else 0.0
    options = (layer.bias, layer.num_layers, dropout, training, layer.bidirectional)
    if given.batch_sizes is None:
        return list(operator(given.x, hx, flat, *options, False))
    return list(operator(given.x, given.batch_sizes, hx, flat, *options))


def _run_ragged(
    layer: nn.RNNBase, given: Arguments, lengths: Tensor, weights: list[list[Tensor]]
) -> list[Tensor]:
    """torch cannot pack an empty row, so that takes a step on zeros, which is then undone."""
    check_lengths(lengths, len(given.x))
    filled = (lengths > 0).to(given.x.device)[:, None]
    x = pack_padded_sequence(given.x.where(filled, 0), lengths.clamp(min=1), enforce_sorted=False)
    state = [part[:, x.sorted_indices] for part in given.state]
    y, *final = run_torch(layer, Arguments(x.data, state, None, x.batch_sizes, None), weights)
    y = pad_packed_sequence(x._replace(data=y), total_length=len(given.x))[0].where(filled, 0)
    pairs = zip(final, given.state, strict=True)
    return [y, *(new[:, x.unsorted_indices].where(filled, old) for new, old in pairs)]
