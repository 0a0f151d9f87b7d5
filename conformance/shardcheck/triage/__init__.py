"""From failures to findings: shrinking, blame, and the catalogue of known faults."""
