"""Classifiers of images that are too large to read whole."""
