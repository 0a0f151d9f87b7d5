"""The files that users keep."""
