"""Writes a case as JAX source, which both workers and `repro.py` run."""
