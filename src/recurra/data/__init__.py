"""Files to tensors: one reader a format, splits, batching and downloads."""
