"""Times every recipe, beside the same network in a plain PyTorch script."""
