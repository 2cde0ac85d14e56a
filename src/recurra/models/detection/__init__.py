"""Fast R-CNN and the pretrained convolutions under it."""
