"""A training step of the `vrnn` recipe's network, compiled and as the plain loop."""

import argparse

import torch

from benchmarks.measure import describe_machine, figure, interleaved, print_head, print_row
from recurra.data.rolls import KEYS
from recurra.models.vrnn import VRNN
from recurra.runs.recipe import resolve

CHORALE_LENGTHS = (25, 130)  # Frames, as in the JSB chorales.


def sequences(rows):
    lengths = torch.randint(*CHORALE_LENGTHS, (rows,))
    frames = (torch.rand(int(lengths.max()), rows, KEYS) < 4 / KEYS).float()
    return (KEYS,), lambda model: model(frames, lengths)


def stills(rows):
    images = (torch.rand(rows, 28 * 28) < 0.13).float()
    return (1, 28, 28), lambda model: model.still(images)


def training_step(config, shape, infer, backend):
    """Forward, backward, clipping and AdamW."""
    model = VRNN(config, shape)
    model.backbone.backend = backend
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        optimiser.zero_grad()
        steps = infer(model)
        (steps.nll + steps.kl).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()

    step()
    return step


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    print_head(describe_machine(), "Recipe", "Batch", "Eager, ms", "Compiled, ms", "Speed-up")
    for name, make, times in (("vrnn", sequences, 1), ("vrnn", sequences, 4), ("vrnn-images", stills, 1)):
        recipe = resolve(name)
        batch = make(rows := times * recipe.train.batch_size)
        steps = {backend: training_step(recipe.model, *batch, backend) for backend in ("eager", "compiled")}
        eager, compiled = interleaved(steps, protected=steps).values()
        print_row(name, rows, figure(1e3 * eager), figure(1e3 * compiled), f"{eager / compiled:.1f}×")


if __name__ == "__main__":
    main()
