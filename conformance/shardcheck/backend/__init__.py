"""The only code that imports JAX. It runs in worker processes."""
