"""Builds PyTorch's shim, tries an untested torch, and hooks its optimizers and loaders."""
