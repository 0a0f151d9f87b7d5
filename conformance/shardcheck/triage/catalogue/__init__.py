"""The known faults of JAX and XLA, and what it takes for one to excuse a failure."""
