"""What to tell: renders stored outcomes."""
