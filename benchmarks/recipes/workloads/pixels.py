"""Images read a pixel a step."""

import numpy as np
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.recipes.plain import Script
from benchmarks.recipes.workloads import Workload


def write_images(folder, scale, shape=(28, 28), count=400, classes=10):
    """Sparse random images with labels, and a few of them to predict."""
    random = np.random.default_rng(scale)
    size = (count * scale, *shape)
    images = random.integers(256, size=size, dtype=np.uint8) * (random.random(size, np.float32) < 0.2)
    np.savez(folder / "images.npz", images=images, labels=np.arange(len(images)) % classes)
    np.save(folder / "few.npy", images[: 8 * scale])
    return {"data.path": folder / "images.npz"}, folder / "few.npy"


def gru_classifier(session):
    recipe, train = session.task.recipe, session.data.train
    width = recipe.model.hidden_size
    gru, readout = nn.GRU(1, width, batch_first=True), nn.Linear(width, 10)
    loader = DataLoader(
        TensorDataset(train.images / 255, train.labels), recipe.train.batch_size, shuffle=True
    )

    def loss(batch):
        images, labels = batch
        _, last = gru(recipe.data.jitter(images).flatten(1)[:, :, None])
        return functional.cross_entropy(readout(last[0]), labels, label_smoothing=0.1)

    return Script(nn.ModuleList([gru, readout]), loader, loss)


WORKLOADS = {"digits": Workload(lambda *place: write_images(*place, shape=(8, 8)), gru_classifier, True)}
