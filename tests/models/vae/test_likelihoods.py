import pytest
import torch
from torch.nn import functional

from recurra.models.vae.likelihoods import LikelihoodConfig

LINE = torch.linspace(-40, 40, 80_001, dtype=torch.float64)
# Every value, and the width that each stands for.
SUPPORTS = {
    "bernoulli": (torch.tensor([0.0, 1.0], dtype=torch.float64), 1),
    "gaussian": (LINE, 1e-3),
    "laplace": (LINE, 1e-3),
    "logistic": (torch.arange(256, dtype=torch.float64) / 255, 1),
}
SETTINGS = [(kind, None) for kind in SUPPORTS] + [(kind, 0.2) for kind in SUPPORTS if kind != "bernoulli"]


@pytest.mark.parametrize(("kind", "scale"), SETTINGS)
def test_mass_sums_to_one_and_draws_follow_it(kind, scale):
    torch.manual_seed(0)
    likelihood, (values, width) = LikelihoodConfig(kind=kind, scale=scale).build(), SUPPORTS[kind]
    parameters = torch.tensor([0.3, -1.0], dtype=torch.float64)[: likelihood.inputs]
    mass = likelihood.nll(parameters, values[:, None]).neg().exp() * width
    assert mass.sum() == pytest.approx(1, abs=1e-5)
    drawn = likelihood.draw(parameters.expand(20_000, -1))[:, 0]
    for power in (1, 2):
        error = (drawn**power).std() / len(drawn) ** 0.5
        assert abs((drawn**power).mean() - mass @ values**power) < 4 * error


def test_the_bernoulli_loss_and_its_slope_are_torchs_even_at_zero_and_far_out():
    logits = torch.tensor([-200, -20, -1, 0, 0.5, 20, 200.0])[:, None].repeat(3, 1).requires_grad_()
    x = torch.tensor([0, 0.3, 1]).repeat_interleave(7)[:, None]
    ours = LikelihoodConfig().build().nll(logits, x)
    theirs = functional.binary_cross_entropy_with_logits(logits, x, reduction="none")[:, 0]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), logits) for loss in (ours, theirs)))


def test_a_level_far_from_the_logistics_location_keeps_a_finite_loss_and_slope():
    parameters = torch.tensor([-30.0, -20.0], requires_grad=True)
    loss = LikelihoodConfig(kind="logistic").build().nll(parameters, torch.tensor([0.5]))
    assert loss.item() == pytest.approx(30.5 / 0.01, rel=1e-3)
    assert torch.autograd.grad(loss, parameters)[0][0] == pytest.approx(-1 / 0.01, rel=1e-3)


@pytest.mark.parametrize("kind", ["gaussian", "laplace", "logistic"])
def test_matched_parameters_have_the_moments(kind):
    torch.manual_seed(0)
    likelihood = LikelihoodConfig(kind=kind).build()
    parameters = likelihood.match(torch.tensor([0.5]), torch.tensor([0.08]))
    drawn = likelihood.draw(parameters.expand(20_000, -1))
    assert (drawn.mean(), drawn.std()) == pytest.approx((0.5, 0.08), rel=0.03)
