"""Turns what users already have into ordinary cases."""
