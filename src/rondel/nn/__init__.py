"""The layers, and the helpers that go with them."""

from rondel.nn.layers import GRU, LSTM, RNN
from rondel.nn.recurrent import Recurrent
from rondel.nn.stacked import Stacked
from rondel.nn.swap import accelerate, restore
from rondel.nn.truncation import detach, windows

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Recurrent",
    "Stacked",
    "accelerate",
    "detach",
    "restore",
    "windows",
]
