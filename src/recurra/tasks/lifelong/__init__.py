"""The task `lifelong-vae`."""
