"""The VAE, and its variants. Images go in as [B, *shape] or flat, and come out flat."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from recurra.config import Config
from recurra.models.mlp import MLPConfig
from recurra.models.vae.coders import CoderConfig
from recurra.models.vae.latents import Joined, Latent, LatentConfig
from recurra.models.vae.likelihoods import Likelihood, LikelihoodConfig


class Terms(NamedTuple):
    """One pass through a VAE. The bound on -log p(x) is nll + kl."""

    nll: Tensor  # [B]
    kl: Tensor  # [B]
    posterior: Tensor  # [B, P]: the latent's parameters.
    output: Tensor  # [B, inputs * D]: the likelihood's parameters.


class VAE(nn.Module):
    """The variational autoencoder (Kingma and Welling, 2014)."""

    def __init__(
        self,
        shape: Sequence[int],
        latent: Latent,
        likelihood: Likelihood,
        coder: CoderConfig,
        decoder: CoderConfig | None = None,
    ) -> None:
        super().__init__()
        self.shape, self.latent, self.likelihood = tuple(shape), latent, likelihood
        self.encoder = coder.encoder(shape, latent.inputs)
        self.decoder = (decoder or coder).decoder(latent.size, shape, likelihood.inputs)

    def forward(self, x: Tensor) -> Terms:
        posterior = self.encoder(x)
        output, kl = self._through(posterior)
        return Terms(self.likelihood.nll(output, x.flatten(1)), kl, posterior, output)

    def _through(self, posterior: Tensor) -> tuple[Tensor, Tensor]:
        return self.decoder(self.latent.draw(posterior)), self.latent.kl(posterior)

    def decode(self, z: Tensor) -> Tensor:
        """[B, D]: the mean image of each code."""
        return self.likelihood.mean(self.decoder(z))

    def generate(self, count: int) -> Tensor:
        """[count, D]: the mean images of codes from the prior."""
        return self.decode(self.latent.prior(count))


class MultiSampleGated(VAE):
    """Trains on the mean of several decoded draws, each behind a gate of its own. Evaluates one, ungated."""

    def __init__(
        self,
        shape: Sequence[int],
        latent: Latent,
        likelihood: Likelihood,
        coder: CoderConfig,
        decoder: CoderConfig | None = None,
        draws: int = 3,
    ) -> None:
        super().__init__(shape, latent, likelihood, coder, decoder)
        gate = (decoder or coder).decoder
        self.gates = nn.ModuleList(gate(latent.size, shape, likelihood.inputs) for _ in range(draws))

    def _through(self, posterior: Tensor) -> tuple[Tensor, Tensor]:
        if not self.training:
            return super()._through(posterior)
        codes = self.latent.draw(posterior.expand(len(self.gates), -1, -1))  # [K, B, Z]
        decoded = self.decoder(codes.flatten(0, 1)).unflatten(0, codes.shape[:2])
        gates = torch.stack([gate(z) for gate, z in zip(self.gates, codes, strict=True)])
        return (gates.sigmoid() * decoded).mean(0), self.latent.kl(posterior)
