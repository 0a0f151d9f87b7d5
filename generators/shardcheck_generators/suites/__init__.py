"""One module for each suite: how its cases are made."""
