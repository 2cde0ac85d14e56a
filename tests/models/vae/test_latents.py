import pytest
import torch
from torch import distributions

from recurra.models.vae.latents import LatentConfig, cool

KINDS = ["gaussian", "categorical", "bernoulli", "beta", "mixture"]
DRAWS = 40_000


def made(kind):
    torch.manual_seed(0)
    latent = LatentConfig(kind=kind, size=2, categories=3).build().eval()
    return latent, torch.randn(latent.inputs), 0.5 * torch.randn(latent.inputs)


def assert_mean_is(values, expected):
    error = values.std(0) / len(values) ** 0.5
    assert ((values.mean(0) - expected).abs() <= 4 * error).all()


@pytest.mark.parametrize("learned_prior", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_kl_matches_a_monte_carlo_estimate(kind, learned_prior):
    latent, posterior, prior = made(kind)
    prior = prior if learned_prior else None
    _, weights = latent.weighted(posterior.expand(DRAWS, -1), prior)
    assert latent.kl(posterior, prior) > 20 * weights.std() / DRAWS**0.5
    assert_mean_is(-weights, latent.kl(posterior, prior))


@pytest.mark.parametrize("kind", KINDS)
def test_draws_and_densities_are_those_of_torchs_distributions(kind):
    latent, posterior, _ = made(kind)
    posterior = posterior.abs()  # Keeps Beta draws off the ends, where torch's density is rounded.
    normal = distributions.Normal(
        posterior[:2], (posterior[-2:] if kind != "mixture" else posterior[2:4]).mul(0.5).exp()
    )
    parts = {
        "gaussian": lambda: [normal],
        "categorical": lambda: [distributions.OneHotCategorical(logits=row) for row in posterior.view(2, 3)],
        "bernoulli": lambda: [distributions.Bernoulli(logits=posterior)],
        "beta": lambda: [distributions.Beta(*posterior.sigmoid().chunk(2))],
        "mixture": lambda: [normal, distributions.OneHotCategorical(logits=posterior[4:])],
    }[kind]()
    z = latent.draw(posterior.expand(DRAWS, -1))
    mean = torch.cat([part.mean for part in parts])
    assert_mean_is(z, mean)
    assert_mean_is((z - mean) ** 2, torch.cat([part.variance for part in parts]))
    pieces = z[0].split([len(part.mean) for part in parts])
    expected = sum(part.log_prob(piece).sum() for part, piece in zip(parts, pieces, strict=True))
    torch.testing.assert_close(latent.log_prob(z[0], posterior), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_the_prior_that_is_sampled_is_the_kls(kind):
    """Under p, the mean of log p - log q is KL(p ‖ q)."""
    latent, _, other = made(kind)
    z = latent.prior(DRAWS)
    assert_mean_is(latent.log_prob(z) - latent.log_prob(z, other), latent.kl(latent.standard, other))


def test_beta_weights_stay_right_where_draws_round_to_0_or_1():
    latent, _, _ = made("beta")
    posterior = torch.full([4], -4.0)
    z, weights = latent.weighted(posterior.expand(DRAWS, -1))
    assert (z == 1).float().mean() > 0.2
    assert_mean_is(-weights, latent.kl(posterior))


@pytest.mark.parametrize("kind", ["categorical", "bernoulli"])
def test_discrete_codes_are_relaxed_in_training_alone(kind):
    latent, posterior, _ = made(kind)
    posterior = posterior.expand(500, -1).requires_grad_()

    def softness(z):
        return float((z * (1 - z)).detach().mean())

    assert softness(latent.draw(posterior)) == 0
    warm = latent.train().draw(posterior)
    assert torch.autograd.grad(warm[:, 0].sum(), posterior)[0].any()
    cool(latent, torch.tensor(0.2))
    assert 0 < softness(latent.draw(posterior)) < softness(warm) / 2
    assert softness(latent.prior(9)) == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_temperature_of_zero_gives_the_centre(kind):
    latent, posterior, _ = made(kind)
    assert torch.equal(latent.tempered(posterior, 0.0), latent.centre(posterior))
