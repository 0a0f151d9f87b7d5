"""One typed interface to a real backend, a group of processes or a compile-only target."""
