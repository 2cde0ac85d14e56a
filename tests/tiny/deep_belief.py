from tests.tiny.deep_autoencoder import tiny

__all__ = ["tiny"]
