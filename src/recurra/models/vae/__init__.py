"""Variational autoencoders. Shapes: B batch, K draws, D values in an image, P a latent's parameters, Z code."""
