"""`selftest`: how soon planted faults are caught."""
