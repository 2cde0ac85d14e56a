"""Cells, each one plain step: `cell(x, state) -> state`.

Shapes: T time, B batch, I input, H hidden, M memory.
"""

from recurra.nn.cells.base import Cell
from recurra.nn.cells.clockwork import ClockworkCell
from recurra.nn.cells.cornn import CoRNNCell
from recurra.nn.cells.elman import ElmanCell
from recurra.nn.cells.gru import GRUCell, LayerNormGRUCell
from recurra.nn.cells.indrnn import IndRNNCell
from recurra.nn.cells.lem import LEMCell
from recurra.nn.cells.lmn import LMNCell
from recurra.nn.cells.lmu import LMUCell
from recurra.nn.cells.lru import LRUCell
from recurra.nn.cells.lstm import LayerNormLSTMCell, LSTMCell
from recurra.nn.cells.min_gru import MinGRUCell
from recurra.nn.cells.ms_lmn import MultiScaleLMNCell
from recurra.nn.cells.slstm import SLSTMCell

CELLS: dict[str, type[Cell]] = {
    "elman": ElmanCell,
    "gru": GRUCell,
    "lstm": LSTMCell,
    "ln_lstm": LayerNormLSTMCell,
    "lmn": LMNCell,
    "ms_lmn": MultiScaleLMNCell,
    "clockwork": ClockworkCell,
    "ln_gru": LayerNormGRUCell,
    "indrnn": IndRNNCell,
    "lmu": LMUCell,
    "lru": LRUCell,
    "min_gru": MinGRUCell,
    "cornn": CoRNNCell,
    "lem": LEMCell,
    "slstm": SLSTMCell,
}
