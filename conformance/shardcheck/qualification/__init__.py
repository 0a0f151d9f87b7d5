"""The must-pass list, and the bundle that records a run of it."""
