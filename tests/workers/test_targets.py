"""The GPU compiler, with no GPU. `tox -e target` installs the plugin that these tests need."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import shardcheck as api
from shardcheck.backends.backend import Backend
from shardcheck.platforms.options import BackendOptions
from shardcheck.running import verdict
from shardcheck.storage import store
from shardcheck.triage.catalogue import entries
from shardcheck.triage.catalogue.standing import Standings
from shardcheck_oracles import ops
from shardcheck_oracles.compiling import PARTITIONER
from shardcheck_oracles.program import Step
from shardcheck_oracles.scope import SUITES
from shardcheck_reports import documents
from support import (
    DATA,
    case_of,
    generated,
    given,
    mesh,
    psum_case,
    pytest_suite,
    saved,
    session_in,
    shardcheck,
    spec,
    stand_in,
    summary,
)

FAULTS = {name: entry for name, entry in entries.ENTRIES.items() if "cpu" not in entry.compilers}
PLUGINS = [each.name for each in importlib.metadata.entry_points(group="jax_plugins")]
if not any("cuda" in name for name in PLUGINS) and not os.environ.get("SHARDCHECK_NEEDS_TARGET"):
    pytest.skip("JAX's CUDA plugin is not installed", allow_module_level=True)


@pytest.fixture(scope="module")
def h100():
    with Backend(BackendOptions(target="h100")) as started:
        yield started


def with_stand_in(folder, code):
    return Backend(BackendOptions(target="h100", variables=stand_in(folder, code)))


def run_script(folder):
    script = Path(folder, "findings", "1", "repro.py")
    assert "shardcheck" not in script.read_text()
    return subprocess.run([sys.executable, script], capture_output=True, text=True)


def test_a_run_covers_every_suite_and_each_report_says_that_no_hardware_was_tested(tmp_path):
    ran = shardcheck("run", "--target", "H100", "--cases", 40, "--workers", 1, "--out", tmp_path)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert summary(tmp_path)["environment"]["target"] == "h100"
    results = list(store.read_results(tmp_path))
    assert {result.suite for result in results if result.verdict == "pass"} == set(SUITES)
    assert any(result.case.compiler_options for result in results)
    report = verdict.read_run(tmp_path)
    assert len(report.passes) >= 5
    assert "never changed one" in ran.stdout
    for name, kind in documents.FORMATS.items():
        assert "No hardware was" in kind.render(report), name
    assert "No hardware was" in shardcheck("diff", tmp_path, tmp_path).stdout


@pytest.mark.parametrize(("target", "devices"), [("a100", 8), ("b200", 512)])
def test_each_target_compiles(target, devices):
    with Backend(BackendOptions(target=target, devices=devices)) as backend:
        outcome = backend.first.judged(psum_case(devices))
    assert target.upper() in backend.environment.device_kind
    assert (outcome.verdict, outcome.witnesses[0].collectives[0].group_size) == ("pass", devices)


def test_the_simulator_reads_what_the_compiler_makes_of_training_steps(h100):
    cases = generated(40, ["training"], seed=3, target=h100.target)
    outcomes = [h100.first.judged(case) for case in cases]
    assert [each.detail for each in outcomes if "simulator" in each.detail] == []
    assert sum(each.verdict == "pass" for each in outcomes) >= 32
    assert len({name for each in outcomes for w in each.witnesses for name in w.passes}) >= 10


def compiled_text(backend, case):
    assert backend.first.judged(case).verdict == "pass"
    return backend.first.observe(case, texts=True).texts["partitioned.hlo"]


@pytest.mark.parametrize(
    ("topic", "opcode"),
    [("ragged_all_to_all", "ragged-all-to-all"), ("pbroadcast", "collective-broadcast")],
)
def test_collectives_that_cpu_lacks_are_judged(topic, opcode, h100):
    cases = [case for case in generated(150, ["collectives"]) if case.topic == topic]
    passed = [case for case in cases if h100.first.judged(case).verdict == "pass"]
    assert any(f" {opcode}" in compiled_text(h100, case) for case in passed)


def product(op, lhs, rhs):
    inputs = [
        given(np.arange(np.prod(s)).reshape(s) % 7 - 3, spec(*[""] * len(s)), "f32")
        for s in (lhs, rhs)
    ]
    inputs[0] = replace(inputs[0], sharding=inputs[0].sharding.with_dim(0, "x"))
    return case_of(mesh(x=2), inputs, [Step((2,), op, (0, 1))], inputs[0].sharding)


def convolution(*window, **groups):
    return ops.Convolution("f32", "highest", window, (0, 1, 2), (0, 1, 2), (0, 1, 2), **groups)


@pytest.mark.parametrize(
    ("case", "call"),
    [
        (product(ops.DotGeneral("f32", "highest", (1,), (0,)), (32, 16), (16, 8)), "__cublas$"),
        (
            product(convolution(ops.WindowDim(3, 2, 1, 1), feature_groups=2), (2, 4, 7), (6, 2, 3)),
            "convForward",
        ),
        (
            product(convolution(ops.WindowDim(3, window_dilation=2)), (4, 2, 7), (3, 2, 3)),
            "__cudnn$conv",
        ),
    ],
)
def test_library_calls_are_judged(case, call, h100):
    assert call in compiled_text(h100, case.with_options((("xla_gpu_enable_triton_gemm", False),)))


@pytest.mark.parametrize("name", FAULTS)
def test_each_reproducer_fails_in_just_its_versions_and_cpu_passes_it(name, h100):
    entry = FAULTS[name]
    standing = Standings().of(entry, h100.first)
    assert standing == ("present" if entry.was_seen_in(h100.environment.jax) else "absent")
    # CPU refuses a bitwise all-reduce.
    assert not h100.builtin_cpu().judged(entries.reproducer(entry)).failed


WINDOWING = (
    "xla_gpu_threshold_for_windowed_einsum_mib=0",
    "--xla_gpu_multi_streamed_windowed_einsum=true",
    "xla_gpu_experimental_enable_alltoall_windowed_einsum=True",
)


@pytest.mark.parametrize(
    ("name", "options", "known", "message"),
    [
        ("bitwise_reduce", (), "gpu-bitwise-all-reduce", "reduction_kind.has_value()"),
        ("packed_pad", (), "gpu-packed-pad", "algebraic_simplifier"),
        ("windowed_einsum", WINDOWING, "gpu-einsum-all-to-all-too-small", "AllToAll split"),
    ],
)
def test_an_abort_is_found_and_its_script_shows_it_with_no_gpu(
    name, options, known, message, tmp_path
):
    flags = [word for option in options for word in ("--compiler-option", option)]
    args = ("replay", DATA / f"gpu_{name}.json", "--target", "h100", "--strict", "--out", tmp_path)
    assert shardcheck(*args, *flags).returncode == 1
    (finding,) = verdict.read_run(tmp_path).findings
    assert finding.known == known
    assert len(finding.case.compiler_options) == min(len(options), 1)
    ran = run_script(tmp_path)
    assert (ran.returncode != 0, message in ran.stderr) == (True, True), ran.stderr


def test_a_script_that_only_compiles_exits_with_0_once_the_abort_is_gone(tmp_path):
    fails = "from shardcheck.hlo import dumps\ndumps.Dump.final = lambda _: os.abort()"
    with with_stand_in(tmp_path, fails) as backend:
        _, (finding,) = session_in(tmp_path / "out", backend).check(backend.first, psum_case())
    assert (finding.verdict, run_script(tmp_path / "out").returncode) == ("crash", 0)


FAULTY_PASS = """
import re
from shardcheck.hlo import dumps
final, stages = dumps.Dump.final, dumps.Dump.stages
def spoiled(text):
    return text and re.sub(r"(f32\\[\\] )add\\(", r"\\1maximum(", text)
def spoiled_stages(dump):
    listed = stages(dump)
    cut = [each.compiler_pass for each in listed].index({name!r})
    return listed[:cut] + [each._replace(text=spoiled(each.text)) for each in listed[cut:]]
dumps.Dump.final, dumps.Dump.stages = lambda dump: spoiled(final(dump)), spoiled_stages
"""


@pytest.mark.parametrize("name", ["layout-assignment", PARTITIONER])
def test_a_wrong_value_is_charged_to_the_first_pass_that_gives_it(name, tmp_path):
    with with_stand_in(tmp_path, FAULTY_PASS.format(name=name)) as backend:
        session = session_in(tmp_path / "out", backend)
        _, (finding,) = session.check(backend.first, psum_case(dtype="f32"))
    assert (finding.outcome.compiler_pass, finding.known, finding.blame) == (name, None, "backend")
    assert session.finish(complete=True).status == 1
    assert summary(tmp_path / "out")["findings"][0]["compiler_pass"] == name
    ran = run_script(tmp_path / "out")
    assert (ran.returncode, "needs 2 NVIDIA GPUs" in ran.stdout) == (2, True), ran.stderr


def test_a_known_fault_of_one_pass_does_not_excuse_another_pass(tmp_path):
    case = entries.reproducer(FAULTS["gpu-hoisted-sum-of-scatter"])
    with with_stand_in(tmp_path, FAULTY_PASS.format(name=PARTITIONER)) as backend:
        _, (finding,) = session_in(tmp_path / "out", backend).check(backend.first, case)
    assert (finding.verdict, finding.known) == ("mismatch", None)


@pytest.mark.parametrize(
    "mistake",
    [
        "lambda i, count: tuple((device,) for device in range(count))",
        "None",
    ],
    ids=["wrong", "raises"],
)
def test_a_mistake_of_the_simulator_is_no_finding_and_no_pass(mistake, tmp_path):
    case = saved(psum_case(), tmp_path / "case.json")
    code = f"from shardcheck.hlo import collectives\ncollectives.groups = {mistake}"
    variables = os.environ | stand_in(tmp_path, code)
    ran = shardcheck("replay", case, "--target", "h100", "--out", tmp_path / "out", env=variables)
    assert (ran.returncode, summary(tmp_path / "out")["findings"]) == (3, []), ran.stdout
    assert "the harness failed" in ran.stdout


def test_a_simulator_that_takes_too_long_is_no_hang_of_the_compiler(tmp_path):
    slow = "import shardcheck.simulation.machine as m\nm.simulate = lambda *_: time.sleep(100)"
    options = BackendOptions(target="h100", timeout=3, variables=stand_in(tmp_path, slow))
    with Backend(options) as backend:
        assert backend.first.judged(psum_case()).verdict == "inconclusive"


REAL_GPU = """
probe._nearest_target = lambda device: "h100"
real = jax.stages.Lowered.compile
def aborting(lowered, *args, **options):
    if all(mark in lowered.as_text() for mark in {marks}):
        os.write(2, b"Check failed: reduction_kind.has_value()\\n")
        os.abort()
    return real(lowered, *args, **options)
if not os.environ.get("SHARDCHECK_WORKER_TARGET"):
    jax.stages.Lowered.compile = aborting
"""


@pytest.mark.parametrize(
    ("marks", "wanted"),
    [
        (["stablehlo.and", '{"y"}'], ("gpu-bitwise-all-reduce", "wrong")),
        (["stablehlo.and"], (None, "right")),
    ],
    ids=["as the target does", "unsplit too"],
)
def test_on_real_gpus_a_fault_is_known_only_if_the_nearest_target_has_it(marks, wanted, tmp_path):
    case = entries.reproducer(FAULTS["gpu-bitwise-all-reduce"])
    variables = stand_in(tmp_path, REAL_GPU.format(marks=marks), "gpu")
    with Backend(BackendOptions("cpu", variables=variables, exclusive=False)) as backend:
        _, (finding,) = session_in(tmp_path / "out", backend).check(backend.first, case)
    assert (finding.known, finding.stock_gpu) == wanted


def test_a_hunt_screens_packs_and_counts_passes(tmp_path):
    options = ("--seconds", 10, "--seed", 1, "--workers", 1, "--corpus", tmp_path / "corpus")
    ran = shardcheck("hunt", "--target", "h100", "--out", tmp_path / "out", *options)
    found = summary(tmp_path / "out")
    assert ran.returncode in (0, 1), ran.stdout + ran.stderr
    assert found["screened"] > sum(found["counts"].values()) > 0
    assert found["screened_passes"]


def test_check_pytest_and_python_take_a_target(tmp_path):
    module = tmp_path / "module.hlo"
    module.write_text(
        "HloModule m\nENTRY main {\n  x = f32[4,4] parameter(0), sharding={devices=[2,1]<=[2]}\n"
        "  ROOT y = f32[4,4] dot(x, x), lhs_contracting_dims={0}, rhs_contracting_dims={0}\n}\n"
    )
    ran = shardcheck("check", module, "--target", "h100", "--out", tmp_path / "check")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    process = pytest_suite(
        tmp_path, "-k", "donate or accumulation", "--cases", 1, "--target", "h100"
    )
    assert "2 passed" in process.communicate(timeout=200)[0]
    x = np.arange(8.0).reshape(4, 2)
    options = {"xla_gpu_enable_latency_hiding_scheduler": True}
    api.assert_conforms(
        lambda x: x.T @ x, x, target="h100", compiler_options=options, cases=4, out=tmp_path / "api"
    )
    for name in ("check", "out", "api"):
        found = json.loads((tmp_path / name / "summary.json").read_text())
        assert (found["environment"]["target"], found["counts"]["pass"] > 0) == ("h100", True)
