"""Write a cell in plain PyTorch, and train it through fused kernels.

The job is recall: a sequence starts with a symbol, and the model names it after 29 steps of noise.
"""

import torch
from torch import nn

import recurra

STEPS, SYMBOLS = 30, 4


class MinimalGatedUnit(nn.Module):
    """One gate both forgets and writes (Zhou et al., 2016). `leak` shrinks the state at each step."""

    def __init__(self, input_size, hidden_size, leak=0.0):
        super().__init__()
        self.leak = leak
        self.gate = nn.Linear(input_size + hidden_size, hidden_size)
        self.candidate = nn.Linear(input_size + hidden_size, hidden_size)
        nn.init.constant_(self.gate.bias, -2.0)  # Start by keeping most of the state.

    def forward(self, x, h):
        write = torch.sigmoid(self.gate(torch.cat([x, h], 1)))
        candidate = torch.tanh(self.candidate(torch.cat([x, write * h], 1)))
        return (1 - self.leak) * (1 - write) * h + write * candidate


class Recall(nn.Module):
    def __init__(self):
        super().__init__()
        # "compiled" raises if the cell cannot be fused, where the default would warn and run a loop.
        self.layer = recurra.nn.Recurrent(
            MinimalGatedUnit, SYMBOLS + 1, 32, batch_first=True, backend="compiled"
        )
        self.readout = nn.Linear(self.layer.output_size, SYMBOLS)

    def forward(self, xs):
        return self.readout(self.layer.final(xs))


def sequences(count):
    """[count, time, features], with the symbol one-hot at the first step and noise in the last feature."""
    symbols, xs = torch.randint(SYMBOLS, (count,)), torch.zeros(count, STEPS, SYMBOLS + 1)
    xs[torch.arange(count), 0, symbols] = 1
    xs[:, 1:, -1] = torch.randn(count, STEPS - 1)
    return xs, symbols


def accuracy(logits, symbols):
    return (logits.argmax(dim=1) == symbols).float().mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    run = recurra.fit(
        Recall(),
        nn.CrossEntropyLoss(),
        sequences(2000),
        sequences(200),
        test_data=sequences(500),
        metrics={"accuracy": accuracy},
        epochs=5,
        lr=0.02,
    )
    print(f"Test accuracy {run.result['test']['accuracy']:.1%}; chance is {1 / SYMBOLS:.0%}.")
    print(f"The report is {run.path / 'report.html'}")
