"""Cells from the literature, for `rondel.Recurrent`, `rondel.Stacked` and `--cell`.

Each is a plain torch module, built as `Cell(input_size, hidden_size)`, that needs nothing of
rondel: copy one to start a custom cell. Those with `lerp` cast by `type_as`, as autocast
mixes dtypes and `lerp` does not promote them.
"""

from rondel.cells.gated import MGU, IndRNN, LiGRU, MinGRU
from rondel.cells.lstm import SLSTM, CoupledLSTM, MultiplicativeLSTM, PeepholeLSTM
from rondel.cells.physical import LIF, CfC

__all__ = [
    "LIF",
    "MGU",
    "SLSTM",
    "CfC",
    "CoupledLSTM",
    "IndRNN",
    "LiGRU",
    "MinGRU",
    "MultiplicativeLSTM",
    "PeepholeLSTM",
]
