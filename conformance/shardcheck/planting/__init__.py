"""Faults and quirks that are put under the harness, to measure what its verdicts are worth."""
