"""One item for each topic, named so that `-k` can pick a suite, a law, a route or a collective."""

import pytest

from shardcheck.suite.harness import attach
from shardcheck_generators.topics import TOPICS, Topic


@pytest.mark.parametrize("topic", TOPICS, ids=lambda topic: f"{topic.suite}-{topic.name}")
def test_conforms(topic: Topic, pytestconfig: pytest.Config) -> None:
    attach(pytestconfig).check(topic)
