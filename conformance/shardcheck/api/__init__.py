"""The Python functions that users call."""
