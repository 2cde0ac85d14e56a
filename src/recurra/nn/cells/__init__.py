"""Cells, each one plain step: `cell(x, state) -> state`.

Shapes: T time, B batch, I input, H hidden, M memory.
"""

from recurra.nn.cells.base import Cell
from recurra.nn.cells.elman import ElmanCell
from recurra.nn.cells.gru import GRUCell
from recurra.nn.cells.lmn import LMNCell
from recurra.nn.cells.lstm import LayerNormLSTMCell, LSTMCell

CELLS: dict[str, type[Cell]] = {
    "elman": ElmanCell,
    "gru": GRUCell,
    "lstm": LSTMCell,
    "ln_lstm": LayerNormLSTMCell,
    "lmn": LMNCell,
}

__all__ = ["CELLS", "Cell", "ElmanCell", "GRUCell", "LMNCell", "LSTMCell", "LayerNormLSTMCell"]
