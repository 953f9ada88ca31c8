"""A cell with a little of all that a program can hold. The stored runs need it unchanged."""

import torch
from torch import nn


class Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clamp(0, 1)

    @staticmethod
    def backward(ctx, g):
        return g / (1 + ctx.saved_tensors[0].abs())


class Mixed(nn.Module):
    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.gates = nn.Linear(input_size + hidden_size, 3 * hidden_size)
        self.mix = nn.Parameter(torch.randn(hidden_size, hidden_size) / 4)
        self.start = nn.Parameter(torch.full([hidden_size], 0.1))
        self.norm, self.drop = nn.LayerNorm(hidden_size), nn.Dropout(0.1)

    def initial_state(self, rows):
        return (
            self.start.expand(rows, -1),
            self.start.new_ones(rows, 2, 2),
            self.start.new_zeros(rows),
        )

    def forward(self, x, state):
        h, memory, clock = state
        f, g, key = self.gates(torch.cat([x, h], 1)).chunk(3, 1)
        key = key.softmax(1)[:, :2]
        memory = memory / 2 + key[:, :, None] * key.flip(1)[:, None]
        recalled = (memory @ key[..., None]).sum(1) * clock.cos()[:, None]
        h = h.lerp(self.drop(self.norm(g + h @ (self.mix - self.mix.T)).tanh()), f.sigmoid())
        return h + Step.apply(h.flip(1)) * recalled, (h, memory, clock + 0.1)
