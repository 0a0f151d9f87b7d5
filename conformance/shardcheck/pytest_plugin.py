"""Options and hooks for `pytest --pyargs shardcheck.suite`. Other test runs load nothing more."""

from collections.abc import Generator

import pytest

from shardcheck.running.flags import FLAGS, Flag
from shardcheck_oracles.scope import DEFAULT_CASES

_PREFIX = "--shardcheck-"
PYTEST_NAMES = {flag.name: flag.name for flag in FLAGS} | {"timeout": "case-timeout"}
"""pytest-timeout has the plain name."""


def _add(group: pytest.OptionGroup, flag: Flag) -> None:
    name = _PREFIX + PYTEST_NAMES[flag.name]
    if flag.metavar is None:
        group.addoption(name, action="store_true", help=flag.help)
    else:
        action = "append" if flag.repeats else "store"
        group.addoption(name, action=action, metavar=flag.metavar, help=flag.help)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("shardcheck")
    for flag in FLAGS:
        _add(group, flag)
    group.addoption(f"{_PREFIX}cases", type=int, default=DEFAULT_CASES, help="For the whole suite.")
    group.addoption(f"{_PREFIX}seed", type=int, default=0, help="Another gives other cases.")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser, args: list[str]) -> Generator[None]:
    """Where the suite is named, an option needs no prefix, unless something else has its name."""
    yield
    if any(arg.startswith("shardcheck.suite") for arg in args):
        ours = {f"--{name}" for name in (*PYTEST_NAMES.values(), "cases", "seed")}
        _, unclaimed = parser.parse_known_and_unknown_args(args)
        for place, arg in enumerate(args):
            if arg in unclaimed and arg.partition("=")[0] in ours:
                args[place] = _PREFIX + arg.removeprefix("--")


def pytest_configure(config: pytest.Config) -> None:
    if any("shardcheck.suite" in arg or "shardcheck/suite" in arg for arg in config.args):
        from shardcheck.suite.harness import attach

        attach(config)
