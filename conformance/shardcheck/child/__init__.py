"""What runs in a worker. Nothing else imports JAX."""
