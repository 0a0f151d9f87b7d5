"""A finding is ready to fix: its stage, its script, and the releases that have it."""

import statistics
import subprocess
import sys

import pytest
from msgspec.structs import replace

from shardcheck.backends.backend import DEVICES_FOR_REPRODUCERS, Backend
from shardcheck.lowering.script import repro_script
from shardcheck.platforms.options import BackendOptions
from shardcheck.triage.catalogue import entries, matching
from shardcheck.triage.origins import origin_of
from shardcheck_oracles.outcome import Outcome, Witness
from shardcheck_oracles.run import Finding, Origin
from shardcheck_reports.finding import finding_lines
from support import ENVIRONMENT, psum_case, session_in

ON_CPU = [entry for entry in entries.ENTRIES.values() if "cpu" in entry.compilers]


def finding_for(case, outcome):
    return Finding(outcome.verdict, None, tuple(case.program.op_names()), case, outcome, ())


def skip_if_fixed(name, backend):
    if not entries.ENTRIES[name].was_seen_in(backend.environment.jax):
        pytest.skip("this JAX lacks the fault")


def test_scripts_are_short_and_use_the_public_api():
    lengths, outcome = [], Outcome("mismatch", witnesses=(Witness(),))
    for case in map(entries.reproducer, ON_CPU):
        script = repro_script(finding_for(case, outcome), ENVIRONMENT)
        lengths.append(sum(map(bool, script.splitlines())))
        # JAX has no public constructor of an unreduced array.
        assert "._src" not in script or any(i.sharding.unreduced for i in case.inputs)
    assert statistics.median(lengths) <= 15


def run_script(entry, backend, folder):
    case = entries.reproducer(entry)
    script = repro_script(finding_for(case, backend.first.judged(case)), backend.environment)
    (folder / "repro.py").write_text(script)
    return subprocess.run([sys.executable, folder / "repro.py"], capture_output=True, text=True)


def test_a_script_prints_what_was_found_and_what_was_wanted(backend, tmp_path):
    skip_if_fixed("strided-slice-wrong-start", backend)
    ran = run_script(entries.ENTRIES["strided-slice-wrong-start"], backend, tmp_path)
    assert ran.returncode == 1
    assert "found Array([1." in ran.stderr
    assert "wanted array([" in ran.stderr


@pytest.fixture(scope="module")
def cpu():
    with Backend(BackendOptions("cpu", devices=DEVICES_FOR_REPRODUCERS)) as started:
        yield started


@pytest.mark.long
@pytest.mark.parametrize("entry", ON_CPU, ids=lambda entry: entry.id)
def test_a_script_fails_just_while_its_fault_is_there(entry, cpu, tmp_path):
    verdict = cpu.first.judged(entries.reproducer(entry)).verdict
    if entry.erratic or verdict in ("unsupported", "inconclusive"):
        pytest.skip("this JAX refuses the reproducer, or what it does is down to chance")
    ran = run_script(entry, cpu, tmp_path)
    assert (ran.returncode == 0) == (verdict == "pass"), ran.stderr[-2000:]
    assert "NameError: name" not in ran.stderr
    assert verdict != "mismatch" or "wanted" in ran.stdout + ran.stderr, ran.stderr[-2000:]


@pytest.mark.parametrize(
    ("name", "stage", "place", "opcode"),
    [
        ("vmap-of-untiled-psum-scatter", "tracing", "", "reduce_scatter"),
        ("trace-on-explicit-axes", "tracing", "jnp.trace", "jnp.trace"),
        ("unit-axis-between-sub-axes", "shardy", "", None),
        ("strided-slice-wrong-start", "xla", "spmd-partitioning", "slice"),
        ("halo-within-one-shard", "xla", "spmd-partitioning", None),
        ("all-reduce-loses-nan", "runtime", "", None),
    ],
)
def test_blame_names_the_stage(name, stage, place, opcode, backend, tmp_path):
    skip_if_fixed(name, backend)
    case = entries.reproducer(entries.ENTRIES[name])
    bench, outcome = (
        session_in(tmp_path, backend).investigation(backend.first).bench,
        backend.first.judged(case),
    )
    finding = replace(finding_for(case, outcome), partitioned=bench.partitioned(case, outcome))
    origin = origin_of(finding, bench)
    assert (origin.stage, origin.place) == (stage, place)
    assert opcode in (None, origin.opcode)


def test_findings_are_merged_by_their_origin_and_not_by_their_ops():
    one = replace(finding_for(psum_case(), Outcome("mismatch")), origin=Origin("xla", "cse", "pad"))
    assert one.cause == replace(one, ops=("grad", "slice")).cause
    assert one.cause != replace(one, origin=Origin("xla", "algsimp", "pad")).cause
    assert one.cause != replace(one, origin=Origin("xla", "cse", "sort")).cause


def test_a_fault_that_comes_back_is_called_a_regression():
    entry = entries.ENTRIES["dynamic-slice-not-clamped"]
    finding = replace(
        finding_for(entries.reproducer(entry), Outcome("mismatch")),
        known=entry.id,
        versions=entry.versions,
        seen_on=entries.record(entry).releases,
    )
    assert not matching.has_returned(finding, replace(ENVIRONMENT, jax="0.10.2"))
    finding = replace(finding, has_returned=matching.has_returned(finding, ENVIRONMENT))
    text = "\n".join(finding_lines(finding, ENVIRONMENT))
    assert "0.10.2, 0.11.2. REGRESSION: 0.12.2" in text
