"""Recurrent parts for any PyTorch model."""

from recurra.nn.cells import (
    CELLS,
    Cell,
    ClockworkCell,
    CoRNNCell,
    ElmanCell,
    GRUCell,
    IndRNNCell,
    LayerNormGRUCell,
    LayerNormLSTMCell,
    LEMCell,
    LMNCell,
    LMUCell,
    LRUCell,
    LSTMCell,
    MinGRUCell,
    MultiScaleLMNCell,
    SLSTMCell,
)
from recurra.nn.drop_ins import GRU, LSTM, RNN, accelerate
from recurra.nn.laes import LAES, LinearAutoencoder
from recurra.nn.recurrent import Recurrent
from recurra.nn.stream import Stream

__all__ = [
    "CELLS",
    "GRU",
    "LAES",
    "LSTM",
    "RNN",
    "Cell",
    "ClockworkCell",
    "CoRNNCell",
    "ElmanCell",
    "GRUCell",
    "IndRNNCell",
    "LEMCell",
    "LMNCell",
    "LMUCell",
    "LRUCell",
    "LSTMCell",
    "LayerNormGRUCell",
    "LayerNormLSTMCell",
    "LinearAutoencoder",
    "MinGRUCell",
    "MultiScaleLMNCell",
    "Recurrent",
    "SLSTMCell",
    "Stream",
    "accelerate",
]
