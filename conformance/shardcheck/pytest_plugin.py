"""Options and hooks for `pytest --pyargs shardcheck.suite`. Other test runs load nothing more."""

from typing import Any

import pytest

_OPTIONS: dict[str, dict[str, Any]] = {
    "platform": {"help": "cpu, cuda, tpu and so on"},
    "plugin": {"help": "a PJRT library, or JAX's JSON file for one"},
    "target": {"help": "a100, h100 or b200: compile for GPUs that are not there, and simulate"},
    "compiler-option": {"action": "append", "metavar": "KEY=VALUE", "help": "an option for XLA"},
    "processes": {"type": int, "help": "share the devices among processes"},
    "coordinator": {"metavar": "HOST:PORT", "help": "on a cluster, where rank 0 listens"},
    "rank": {"type": int, "help": "this host's, on a cluster (default: the launcher's)"},
    "devices": {"type": int, "help": "use this many devices"},
    "partitioner": {"choices": ["shardy", "gspmd"], "help": "use only this one"},
    "profile": {"help": "a backend's profile"},
    "out": {"help": "a folder that holds no run yet"},
    "cases": {"type": int, "default": 1000, "help": "cases for the whole suite (default: 1000)"},
    "seed": {"type": int, "default": 0, "help": "another seed gives other cases"},
    "case-timeout": {"type": float, "help": "seconds for each case"},
    "strict": {"action": "store_true", "help": "fail on known faults too"},
    "plant": {"help": "a planted fault, as in shardcheck selftest"},
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("shardcheck")
    for name, details in _OPTIONS.items():
        group.addoption(f"--shardcheck-{name}", **details)


def pytest_load_initial_conftests(parser: pytest.Parser, args: list[str]) -> None:
    """Where the suite is named, its options need no prefix. Elsewhere they could clash."""
    if any(arg.startswith("shardcheck.suite") for arg in args):
        group = parser.getgroup("shardcheck")
        for name, details in _OPTIONS.items():
            if name != "strict":
                destination = f"shardcheck_{name.replace('-', '_')}"
                group.addoption(f"--{name}", dest=destination, **details)


def pytest_configure(config: pytest.Config) -> None:
    if any("shardcheck.suite" in arg or "shardcheck/suite" in arg for arg in config.args):
        from shardcheck.suite.harness import attach

        attach(config)
