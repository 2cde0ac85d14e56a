"""Speed up a model that already uses torch.nn.GRU, LSTM or RNN, and see that its results stay the same."""

import copy
import timeit

import torch
from torch import nn
from torch.nn import functional

import recurra

STEPS, BATCH, FEATURES, TAGS = 200, 32, 8, 5


class Tagger(nn.Module):
    """An ordinary PyTorch model, which knows nothing of recurra."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(FEATURES, 64, batch_first=True)
        self.readout = nn.Linear(64, TAGS)

    def forward(self, xs):
        return self.readout(self.gru(xs)[0])


def gradients(model, xs, tags):
    loss = functional.cross_entropy(model(xs).flatten(0, 1), tags.flatten())
    return torch.autograd.grad(loss, list(model.parameters()))


def milliseconds(model, xs, tags):
    return 1000 * min(timeit.repeat(lambda: gradients(model, xs, tags), number=1, repeat=5))


if __name__ == "__main__":
    torch.manual_seed(0)
    batch = torch.randn(BATCH, STEPS, FEATURES), torch.randint(TAGS, (BATCH, STEPS))

    plain = Tagger()
    fast = recurra.accelerate(copy.deepcopy(plain))  # It works in place; the copy is only for comparing.

    # The first call compiles, so it comes before the timing. Later processes load the kernels from disk.
    torch.testing.assert_close(gradients(fast, *batch), gradients(plain, *batch))
    plain.load_state_dict(fast.state_dict())  # Checkpoints load both ways.

    before, after = milliseconds(plain, *batch), milliseconds(fast, *batch)
    print(f"The gradients agree. Forward and backward: {before:.1f} ms before, {after:.1f} ms after.")
