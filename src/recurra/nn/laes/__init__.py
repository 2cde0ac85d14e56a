"""The linear autoencoder for sequences: its closed-form fit, and networks that start from it."""

from recurra.nn.laes.autoencoders import LAES, LinearAutoencoder
from recurra.nn.laes.initialise import initialise_lmn, initialise_rnn, least_squares

__all__ = ["LAES", "LinearAutoencoder", "initialise_lmn", "initialise_rnn", "least_squares"]
