"""Hooks Paddle's optimizers, loaders and sharing of tensors."""
