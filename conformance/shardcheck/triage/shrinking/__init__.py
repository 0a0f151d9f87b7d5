"""Makes failing cases smaller."""
