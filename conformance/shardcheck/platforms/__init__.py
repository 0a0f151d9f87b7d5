"""What kinds of backend there are, and how one is asked for."""
