"""The task `vae`, and the parts that other VAE tasks share."""
