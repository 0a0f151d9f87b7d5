import itertools
from typing import get_args

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardcheck import strategies
from shardcheck.storage import formats
from shardcheck_generators import stream, topics
from shardcheck_generators.target import Target
from shardcheck_oracles import coverage, ops
from shardcheck_oracles.expected import expected_outputs
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.laws import LAWS
from shardcheck_oracles.ops.regions import Style
from shardcheck_oracles.scope import DEFAULT_CASES, SUITES
from shardcheck_oracles.tensor import DTYPES
from support import generated


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(strategies.cases())
def test_cases_are_valid_and_survive_storage(case):
    assert formats.parse_case(formats.case_text(case), "test") == case


@pytest.mark.parametrize("devices", [1, 2, 3, 6, 16])
def test_every_topic_fits_any_number_of_devices(devices):
    for case in generated(len(topics.TOPICS) + 50, target=Target(devices)):
        assert formats.validated(case, "test").devices_needed <= devices


def test_no_case_for_hundreds_of_devices_is_huge():
    for case in generated(150, ["identities"], target=Target(512, all_devices=True)):
        assert case.mesh.size == 512
        assert max(type_.nbytes for type_ in case_types(case).values()) <= 1 << 28


def test_placement_and_identities_have_no_tolerance():
    for case in generated(300, ["placement", "identities"]):
        if not any(getattr(given.data, "specials", False) for given in case.inputs):
            assert all(v.slack is None for side in case.sides for v in expected_outputs(side))


def test_each_law_holds_in_the_oracle_by_each_route():
    seen = set()
    for case in generated(150, ["identities"]):
        left, right = (expected_outputs(side)[-1].array for side in case.sides)
        assert (left == right).all()
        seen.add((case.law.name, case.law.route))
    assert seen == {(law.name, route) for law in LAWS.values() for route in law.routes}
    assert len(LAWS) >= 16


def test_a_default_run_reaches_every_op_split_dtype_and_mode():
    cases = itertools.islice(stream.cases(list(topics.TOPICS), Target(), 0), DEFAULT_CASES)
    uses = {use for case in cases for use in coverage.uses(case)}
    assert {use.op for use in uses} >= set(coverage.all_op_names())
    assert {use.split for use in uses} == set(coverage.SPLITS)
    assert {use.dtype for use in uses} == set(DTYPES)
    assert {use.mode for use in uses} == set(coverage.MODES)


def test_derivatives_are_taken_in_every_style_and_by_other_operands():
    steps = (step for case in generated(300, ["transforms"]) for step in case.program.walk())
    derivatives = [step.op for step in steps if isinstance(step.op, ops.Derivative)]
    assert {op.style for op in derivatives} == set(get_args(Style))
    assert {op.wrt > 0 for op in derivatives} == {False, True}


@pytest.mark.long
def test_steering_covers_more_than_twice_as_many_plain_cases_do():
    def covered(cases):
        return {each for case in cases for each in coverage.features(coverage.uses(case), ())}

    steered = stream.cases(topics.in_suites(["programs"]), Target(), 0, slice(0, 150, 1))
    assert len(covered(steered)) > len(covered(generated(300, ["programs"])))


def test_steering_keeps_to_the_allowed_cases():
    def allowed(case):
        return case.mesh.size < 8

    chosen = topics.in_suites(["programs"])
    assert all(map(allowed, stream.cases(chosen, Target(), 0, slice(0, 40, 1), allowed)))


def test_shards_divide_the_same_stream_among_them():
    def ids(start, step):
        part = slice(start, 40, step)
        return [case.id for case in stream.cases(topics.in_suites(SUITES), Target(), 3, part)]

    whole = ids(0, 1)
    assert [ids(index, 3) for index in range(3)] == [whole[index::3] for index in range(3)]


def test_most_draws_of_the_public_strategies_split_something():
    splits = []

    @settings(max_examples=200, derandomize=True, database=None, deadline=None)
    @given(st.data())
    def draw(data):
        mesh = data.draw(strategies.meshes())
        sharding = data.draw(strategies.shardings(mesh, data.draw(strategies.shapes(mesh))))
        splits.append(mesh.extent(sharding.splitting) > 1)

    draw()
    assert sum(splits) > 0.7 * len(splits)
