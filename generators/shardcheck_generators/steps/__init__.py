"""Recipes: each adds one op, or one idiom of a few ops, on top of an earlier value."""
