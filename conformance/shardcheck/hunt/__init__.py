"""`hunt`: an open-ended search for faults, in simulation first."""
