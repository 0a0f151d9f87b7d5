"""SimGrid's time-independent MPI traces."""
