"""Recurrent parts for any PyTorch model."""

from recurra.nn.cells import CELLS, Cell, ElmanCell, GRUCell, LayerNormLSTMCell, LMNCell, LSTMCell
from recurra.nn.drop_ins import GRU, LSTM, RNN, accelerate
from recurra.nn.recurrent import Recurrent
from recurra.nn.stream import Stream

__all__ = [
    "CELLS",
    "GRU",
    "LSTM",
    "RNN",
    "Cell",
    "ElmanCell",
    "GRUCell",
    "LMNCell",
    "LSTMCell",
    "LayerNormLSTMCell",
    "Recurrent",
    "Stream",
    "accelerate",
]
