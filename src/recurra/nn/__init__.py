"""Recurrent parts for any PyTorch model."""

from recurra.nn.acceleration import accelerate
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
from recurra.nn.cells.unrolled import UnrolledCell
from recurra.nn.drop_ins import GRU, LSTM, RNN
from recurra.nn.growth import add_memory_module
from recurra.nn.laes import LAES, LinearAutoencoder
from recurra.nn.pretraining import initialise_from_laes, initialise_from_unrolled, unrolled_like
from recurra.nn.recurrent import Recurrent
from recurra.nn.regularisers import norm_stabiliser, recurrent_matrices, soft_orthogonality
from recurra.nn.stream import Stream
from recurra.nn.tcn import TCN

__all__ = [
    "CELLS",
    "GRU",
    "LAES",
    "LSTM",
    "RNN",
    "TCN",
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
    "UnrolledCell",
    "accelerate",
    "add_memory_module",
    "initialise_from_laes",
    "initialise_from_unrolled",
    "norm_stabiliser",
    "recurrent_matrices",
    "soft_orthogonality",
    "unrolled_like",
]
