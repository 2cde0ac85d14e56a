"""Stacks that are pretrained layer by layer, and then fine-tuned as a classifier or an autoencoder."""
