"""Reads a module that has not been partitioned into a case."""
