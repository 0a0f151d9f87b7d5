"""Property-based conformance tests for the sharding semantics of JAX backends."""
