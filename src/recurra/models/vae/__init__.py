"""Variational autoencoders. Shapes: B batch, K draws, D values of an image, P latent parameters, Z code."""
