"""A scan as one operator of `torch.compile`'s graph. Only Dynamo imports this package, while it traces."""
