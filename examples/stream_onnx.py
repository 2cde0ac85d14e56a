"""Train a filter on whole sequences, then run it a sample at a time in ONNX Runtime.

Needs `pip install 'recurra[export]'`.
"""

import numpy as np
import onnxruntime
import torch
from torch import nn

import recurra

HIDDEN = 16


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = recurra.nn.Recurrent("gru", 1, HIDDEN, batch_first=True)
        self.readout = nn.Linear(HIDDEN, 1)

    def forward(self, noisy):
        return self.readout(self.layer(noisy)[0])


def waves(count, steps=50):
    """Slow sines with noise and without, as [count, steps, 1]."""
    rate, phase = 0.1 + 0.1 * torch.rand(count, 1, 1), 2 * torch.pi * torch.rand(count, 1, 1)
    clean = torch.sin(rate * torch.arange(steps)[:, None] + phase)
    return clean + 0.5 * torch.randn_like(clean), clean


def denoise(file, samples):
    """The serving side, which needs neither torch nor recurra. The caller holds the state."""
    session = onnxruntime.InferenceSession(file)
    state = np.zeros((1, HIDDEN), np.float32)
    for t, sample in enumerate(samples):
        inputs = {"noisy": np.float32([[sample]]), "reset": np.array([t == 0]), "state_0": state}
        estimate, state = session.run(["clean", "next_state_0"], inputs)
        yield estimate.item()


if __name__ == "__main__":
    torch.manual_seed(0)
    run = recurra.fit(Denoiser(), nn.MSELoss(), waves(2000), waves(200), epochs=4, lr=0.02)
    step = recurra.export(run.model, waves(2)[0], run.path / "step.onnx", stream=True, outputs=["clean"])

    noisy, clean = (wave.flatten().numpy() for wave in waves(1, steps=1000))
    filtered = np.array(list(denoise(step.path, noisy)))
    print(f"{step.path} takes {step.inputs}")
    print(f"Squared error {np.mean((filtered - clean) ** 2):.3f}, from {np.mean((noisy - clean) ** 2):.3f}.")
