"""Two-word phrases: `examples` reads them, `evidence` makes their features from tables of `lookup`."""
