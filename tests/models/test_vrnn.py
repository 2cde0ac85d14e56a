import math

import pytest
import torch
from torch import distributions

from recurra.models.vrnn import VRNN, VRNNConfig
from tests.compiler.agreement import assert_close

LENGTHS = torch.tensor([5, 2, 4])
PAIRS = [
    ("gaussian", "bernoulli"),
    ("categorical", "gaussian"),
    ("bernoulli", "laplace"),
    ("mixture", "logistic"),
    ("beta", "bernoulli"),
]


def network(latent="gaussian", likelihood="bernoulli", backend="eager", shape=(6,), **keys):
    torch.manual_seed(0)
    sizes = {"hidden_size": 7, "features": 5, "decoder": {"layers": 1, "width": 9}}
    kinds = {"latent": {"kind": latent, "size": 3, "categories": 4}, "likelihood": {"kind": likelihood}}
    model = VRNN(VRNNConfig(**sizes | kinds | keys), shape)
    model.backbone.backend = backend
    return model


def bits(*shape):
    return torch.randint(2, shape, generator=torch.Generator().manual_seed(1)).float()


def with_gradients(model, steps):
    loss = (steps.nll + steps.kl).sum() + steps.hidden.sum()
    return [*steps, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]


@pytest.mark.parametrize("still", [False, True])
def test_compiled_values_and_gradients_match_the_loop(still):
    """A kernel draws other numbers than the loop, so the noise is fixed."""
    found = []
    for backend, dtype in (("compiled", torch.float32), ("eager", torch.float64)):
        model, xs = network(backend=backend).to(dtype), bits(5, 3, 6).to(dtype)
        noise = torch.randn(3, 3).to(dtype)

        def choose(posterior, noise=noise):
            return posterior[:, :3] + noise * (posterior[:, 3:] / 2).exp()

        steps = model.still(xs[0], choose=choose) if still else model(xs, LENGTHS, choose)
        found.append(with_gradients(model, steps))
    assert_close(*found)


@pytest.mark.parametrize(("latent", "likelihood"), PAIRS)
def test_every_latent_trains_on_a_kernel_and_its_bound_is_the_mean_importance_weight(latent, likelihood):
    model, xs, draws = network(latent, likelihood, "compiled", num_layers=1), bits(5, 3, 6), 2000
    with torch.no_grad():
        model.posterior.weight.mul_(5)  # A KL that stands out of the noise.
    gradients = with_gradients(model, model(xs, LENGTHS))[7:]
    assert all(each.isfinite().all() and each.any() for each in gradients)

    with torch.no_grad():
        weights = model.eval().log_weights(xs, LENGTHS, draws)
        model.backbone.backend = "eager"
        steps = model(xs.repeat(1, draws, 1), LENGTHS.repeat(draws))
    bounds = (steps.nll + steps.kl).sum(0).view(draws, -1)
    error = ((bounds.var(0) + weights.var(0)) / draws).sqrt()
    assert ((bounds.mean(0) + weights.mean(0)).abs() < 4 * error).all()
    assert steps.kl.sum(0).mean() > 4 * error.max()


@torch.no_grad()
def test_importance_sampling_gives_probabilities_that_sum_to_one():
    model = network(shape=(2,)).eval()
    model.posterior.bias += 0.5  # Off the prior, and wide enough for weights of finite variance.
    every = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 4).view(16, 2, 2).transpose(0, 1)
    nll = model.importance_nll(every, None, draws=5000, at_once=1500)
    assert (-nll).exp().sum() == pytest.approx(1, abs=0.03)
    assert (-model.log_weights(every, None, 500).mean(0) > nll + 0.3).all()

    counted = model.generate(2, 20000)[0].transpose(0, 1).flatten(1) @ torch.tensor([8.0, 4, 2, 1])
    assert counted.long().bincount() / 20000 == pytest.approx((-nll).exp(), abs=0.012)


def test_a_frame_reaches_its_own_prior_and_output_only_through_its_code():
    model, xs = network(), bits(5, 3, 6)
    changed = torch.cat([xs[:2], 1 - xs[2:3], xs[3:]])
    one, two = (model(each, choose=lambda p: torch.ones_like(p[:, :3])) for each in (xs, changed))
    for name in ("prior", "output"):
        assert torch.equal(getattr(one, name)[:3], getattr(two, name)[:3])
        assert not torch.allclose(getattr(one, name)[3], getattr(two, name)[3])
    assert not torch.allclose(one.posterior[2], two.posterior[2])


def test_padding_touches_nothing():
    model, xs = network(), bits(5, 3, 6)
    xs[2:, 1] = math.nan
    padded, alone = model(xs, LENGTHS, model.latent.centre), model(xs[:2, 1:2], None, model.latent.centre)
    torch.testing.assert_close(padded.nll[:, 1].sum(), alone.nll.sum())
    torch.testing.assert_close(padded.kl[:, 1].sum(), alone.kl.sum())
    assert all(each.isfinite().all() for each in with_gradients(model, padded))


def test_a_still_image_reads_its_reconstructions_and_is_scored_on_itself():
    model, x = network(), bits(3, 6)
    passes = model.still(x, 3, model.latent.centre)
    inputs = torch.cat([x[None], passes.output[:-1].sigmoid()])
    torch.testing.assert_close(passes.codes, model(inputs, None, model.latent.centre).codes)
    torch.testing.assert_close(passes.nll, -distributions.Bernoulli(logits=passes.output).log_prob(x).sum(-1))


@pytest.mark.filterwarnings("error")
def test_convolutional_coders_run_in_the_loop_without_a_warning():
    coder = {"kind": "conv", "channels": [2], "layers": 0}
    model = network(backend="auto", shape=(1, 5, 4), coder=coder, decoder=coder)
    assert model.still(bits(3, 1, 5, 4)).output.shape == (4, 3, 20)
    assert model.generate(1, 2)[1].shape == (1, 2, 20)


@pytest.mark.parametrize("cell", ["gru", "lmn", "lru", "tcn"])
def test_any_backbone_serves(cell):
    assert network(cell=cell)(bits(5, 3, 6), LENGTHS).hidden[0].any()


def test_settings_that_would_do_nothing_are_refused():
    with pytest.raises(ValueError, match="takes no zoneout"):
        VRNNConfig(zoneout=0.1)
