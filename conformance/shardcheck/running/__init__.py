"""A run: its plan, its cases, and the one place that decides its verdict."""
