"""What is particular to each framework. See `tessalloc.torch` and `tessalloc.paddle`."""
