"""Dense networks of small images."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, RandomSampler, TensorDataset

from benchmarks.recipes.plain import Script
from benchmarks.recipes.workloads import Workload
from benchmarks.recipes.workloads.pixels import write_images

PIXELS, CLASSES = 28 * 28, 10


def write_digits(folder, scale, shape=(28, 28), train=512):
    """So many are left to train on that every batch is full."""
    overrides, inputs = write_images(folder, scale, shape, train * 5 // 4)
    return overrides | {"data.limit": train * scale}, inputs


def mlp(*widths, activation=nn.ReLU, bias=True):
    layers = [part for ends in pairwise(widths) for part in (nn.Linear(*ends, bias=bias), activation())]
    return nn.Sequential(*layers[:-1])


def shuffled(session, *tensors):
    return DataLoader(TensorDataset(*tensors), session.task.recipe.train.batch_size, shuffle=True)


def flat_images(session):
    return shuffled(session, session.data.train.images.flatten(1) / 255, session.data.train.labels)


def bits(greys):
    return (torch.rand_like(greys) < greys).float()


def bernoulli_nll(logits, values):
    return functional.binary_cross_entropy_with_logits(logits.float(), values, reduction="sum")


def drawn(moments):
    mean, log_variance = moments.float().chunk(2, -1)
    return mean + torch.randn_like(mean) * (0.5 * log_variance).exp()


def standard_kl(moments):
    mean, log_variance = moments.float().chunk(2, -1)
    return 0.5 * (mean.square() + log_variance.exp() - log_variance - 1).sum()


def coders(config, categories=0):
    size, hidden = config.latent.size, [config.coder.width] * config.coder.layers
    encoder = mlp(PIXELS, *hidden, 2 * size + categories, activation=nn.GELU)
    return nn.ModuleList([encoder, mlp(size + categories, *hidden, PIXELS, activation=nn.GELU)])


def vae(session):
    encoder, decoder = model = coders(session.task.recipe.model)

    def loss(batch):
        x = bits(batch[0])
        moments = encoder(x)
        return (bernoulli_nll(decoder(drawn(moments)), x) + standard_kl(moments)) / len(x)

    return Script(model, flat_images(session), loss)


def student_and_teacher(session):
    """At the last of ten tasks, when nine tenths of a batch are the teacher's."""
    config, rows = session.task.recipe.model, session.task.recipe.train.batch_size
    encoder, decoder = student = coders(config, CLASSES)
    old_encoder, old_decoder = coders(config, CLASSES - 1).requires_grad_(False)
    size, replayed = config.latent.size, rows * (CLASSES - 1) // CLASSES
    train, real = session.data.train, rows - replayed
    images = train.images[train.labels == CLASSES - 1].flatten(1) / 255
    loader = DataLoader(images, real, sampler=RandomSampler(images, num_samples=100 * real))

    def loss(new):
        kinds = functional.one_hot(torch.randint(CLASSES - 1, (replayed,)), CLASSES - 1)
        codes = torch.cat([torch.randn(replayed, size), kinds], 1)
        old = old_decoder(codes).float().sigmoid()
        x = bits(torch.cat([new, old]))
        moments, logits = encoder(x).float().split([2 * size, CLASSES], 1)
        shares, taught = logits.log_softmax(1), old_encoder(x[real:])[:, 2 * size :].float().log_softmax(1)
        z = torch.cat([drawn(moments), functional.gumbel_softmax(logits)], 1)
        total = bernoulli_nll(decoder(z), x) + standard_kl(moments) + (shares.exp() * shares).sum()
        total = total - config.novelty * shares[:real, -1].sum()
        total = total + config.consistency * (taught.exp() * (taught - shares[real:, :-1])).sum()
        return (total + config.alignment * bernoulli_nll(decoder(functional.pad(codes, (0, 1))), old)) / rows

    return Script(student, loader, loss)


def layer_widths(session):
    return [PIXELS, *(planned.layer.width for planned in session.task.recipe.model.layers)]


def deep_autoencoder(session):
    widths = layer_widths(session)
    model = nn.Sequential(*(mlp(*each, activation=nn.Sigmoid) for each in (widths, widths[::-1])))
    return Script(model, flat_images(session), lambda batch: bernoulli_nll(model(batch[0]), batch[0]))


def classifier(model, loader, smoothing, prepare=lambda images: images):
    def loss(batch):
        return functional.cross_entropy(model(prepare(batch[0])), batch[1], label_smoothing=smoothing)

    return Script(model, loader, loss)


def deep_belief(session):
    recipe = session.task.recipe
    layers = mlp(*layer_widths(session), CLASSES, activation=nn.Sigmoid)
    model = nn.Sequential(nn.Dropout(recipe.model.input_dropout), layers)
    return classifier(model, flat_images(session), recipe.train.label_smoothing)


def perceptron(session):
    model = mlp(PIXELS, session.task.recipe.model.layers[0].width, CLASSES, bias=False)

    def loss(batch):
        images, labels = batch
        return bernoulli_nll(model(images), functional.one_hot(labels, CLASSES).float()) / len(labels)

    return Script(model, flat_images(session), loss)


WORKLOADS = {
    "vae": Workload(write_digits, vae, False),
    "lifelong-vae": Workload(write_digits, student_and_teacher, False),
    "deep-autoencoder": Workload(write_digits, deep_autoencoder, False),
    "deep-belief": Workload(write_digits, deep_belief, False),
    "mnist-mlp": Workload(write_digits, perceptron, False),
}
