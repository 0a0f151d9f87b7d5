"""Runs XLA's partitioned programs in NumPy."""
