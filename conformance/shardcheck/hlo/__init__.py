"""Reads the HLO text that XLA prints."""
