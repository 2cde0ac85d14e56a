"""Rules for convolution and pooling."""
