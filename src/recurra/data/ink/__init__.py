"""Online handwriting: its formats, the features that a network reads, and ink made from other ink."""
