"""The suites as pytest items: `pytest --pyargs shardcheck.suite`."""
