"""Networks that start as a LAES, and so hold their past from the first update on.

They follow the LAES where their nonlinearity is near the identity: for tanh, while values are small.
"""

import torch
from torch import Tensor, nn

from recurra.nn.cells import ElmanCell, LMNCell
from recurra.nn.laes.autoencoders import LinearCoder

ROWS_AT_ONCE = 4096


@torch.no_grad()
def initialise_rnn(cell: ElmanCell | nn.RNNCell | nn.RNN, laes: LinearCoder) -> None:
    """h_t = f(A(x_t - mean) + B h_{t-1}). Of a torch layer, this sets the first layer's forward direction."""
    if isinstance(cell, ElmanCell):
        weights = [cell.input.weight, cell.recurrent.weight, cell.input.bias]
    elif isinstance(cell, nn.RNNCell):
        weights = list(filter(torch.is_tensor, [cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh]))
    elif isinstance(cell, nn.RNN):
        weights = list(cell.all_weights[0])  # type: ignore[arg-type]
    else:
        raise TypeError(f"A {type(cell).__name__} is no simple RNN. Give an ElmanCell, an RNNCell or an RNN.")
    _check_sizes(laes, cell.input_size, hidden_size=cell.hidden_size)
    from_input, from_state, *biases = weights
    if not biases and laes.mean.any():
        raise ValueError("A layer with no bias cannot subtract the mean. Fit the LAES with centre=False.")
    from_input.copy_(laes.A)
    from_state.copy_(laes.B)
    for bias in biases:
        bias.copy_(-laes.A @ laes.mean / len(biases))


@torch.no_grad()
def initialise_lmn(cell: LMNCell, laes: LinearCoder) -> None:
    """m_t = f(A x_t) - A mean + B m_{t-1}: only the input passes the nonlinearity, never the memory."""
    _check_sizes(laes, cell.input_size, hidden_size=cell.hidden_size, memory_size=cell.memory_size)
    cell.input.weight.copy_(laes.A)
    cell.input.bias.zero_()
    cell.read.weight.zero_()
    nn.init.eye_(cell.write.weight)
    cell.write.bias.copy_(-laes.A @ laes.mean)
    cell.keep.weight.copy_(laes.B)


@torch.no_grad()
def least_squares(features: Tensor, targets: Tensor) -> Tensor:
    """The weight [O, F] of the bias-free layer that best maps `features` [N, F] to `targets` [N, O].

    Where several do equally well it is the smallest, so a feature that is always zero gets no weight.
    """
    if features.ndim != 2 or targets.ndim != 2 or len(features) != len(targets):
        shapes = f"{list(features.shape)} and {list(targets.shape)}"
        raise ValueError(f"Features and targets must be [N, F] and [N, O], not {shapes}.")
    width = features.shape[1]
    products = features.new_zeros(width, width + targets.shape[1], dtype=torch.float64)
    for rows, wanted in zip(features.split(ROWS_AT_ONCE), targets.split(ROWS_AT_ONCE), strict=True):
        both = torch.cat([rows.double(), wanted.to(products)], dim=1)
        products.addmm_(both[:, :width].T, both)
    if not products.isfinite().all():
        raise ValueError("The features or targets hold NaN or infinite values.")
    weight = torch.linalg.pinv(products[:, :width], hermitian=True) @ products[:, width:]
    return weight.T.to(torch.promote_types(features.dtype, torch.float32)).contiguous()


def _check_sizes(laes: LinearCoder, input_size: int, **widths: int) -> None:
    if input_size != laes.input_size or set(widths.values()) != {laes.memory_size}:
        sizes = ", ".join(f"{name}={size}" for name, size in widths.items())
        raise ValueError(
            f"The cell has input_size={input_size}, {sizes}, but the LAES reads {laes.input_size} features "
            f"into {laes.memory_size} units. Make them the same."
        )
