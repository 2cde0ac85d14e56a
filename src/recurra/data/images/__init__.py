"""Images from IDX files, folders and arrays, as tensors of one size."""
