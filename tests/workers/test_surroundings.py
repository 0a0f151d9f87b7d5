"""Other people's flags, plugins and versions of JAX, and what reaches them of this machine."""

import os
import sys
from pathlib import Path

import pytest

import shardcheck_oracles
from shardcheck.backends.backend import Backend
from shardcheck.platforms.options import BackendOptions
from shardcheck_reports import documents
from support import (
    PLANTING,
    psum_case,
    pytest_suite,
    saved,
    session_in,
    shardcheck,
    stand_in,
    summary,
)

FAILING_INSIDE_JAX = """
from jax._src.lax import parallel
parallel.psum_p.abstract_eval = lambda *args, **options: parallel.psum(None, 1, 2, 3)
"""
WITHOUT_OLD_NAMES = """
from jax._src.interpreters import mlir
jax.config._value_holders.pop("jax_use_shardy_partitioner", None)
original = vars(mlir).pop("JaxIrContext")
for name, f in list(vars(mlir).items()):
    if "JaxIrContext" in getattr(getattr(f, "__code__", None), "co_names", ()):
        setattr(mlir, name, type(f)(f.__code__, vars(mlir) | {"JaxIrContext": original}))
jax.interpreters.mlir.make_ir_context = mlir.make_ir_context
"""


def test_xla_flags_may_start_with_a_space(tmp_path):
    variables = os.environ | {"XLA_FLAGS": " --xla_force_host_platform_device_count=8"}
    case = saved(psum_case(), tmp_path / "case.json")
    ran = shardcheck("replay", case, "--out", tmp_path / "out", env=variables)
    assert ran.returncode == 0, ran.stdout + ran.stderr


def test_the_suite_runs_beside_a_conftest_with_options_of_the_same_names(tmp_path):
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser):\n"
        "    parser.addoption('--seed')\n"
        "    parser.addoption('--profile', action='store_true')\n"
    )
    options = ("--seed", 5, "--profile", "--shardcheck-seed", 7, "--cases", 1)
    process = pytest_suite(tmp_path, "-k", "donate", *options)
    output, _ = process.communicate(timeout=200)
    assert process.returncode == 0, output
    assert summary(tmp_path / "out")["seed"] == 7


def test_a_jax_without_the_partitioners_flag_or_its_context_class_starts(tmp_path):
    variables = stand_in(tmp_path, WITHOUT_OLD_NAMES)
    with Backend(BackendOptions("cpu", variables=variables)) as backend:
        assert backend.first.judged(psum_case()).verdict == "pass"
        assert backend.environment.partitioners == ("shardy",)


@pytest.mark.parametrize("fault", [FAILING_INSIDE_JAX, PLANTING.format(name="all-reduce-doubled")])
def test_stored_results_hold_no_absolute_path(fault, tmp_path, needs_hook):
    with Backend(BackendOptions("cpu", variables=stand_in(tmp_path, fault))) as backend:
        session = session_in(tmp_path / "out", backend)
        session.check(backend.first, psum_case())
    report = session.finish(complete=True)
    assert report.findings
    stored = [path.read_text() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    stored += [kind.render(report) for kind in documents.FORMATS.values() if kind.file_name]
    for folder in (sys.prefix, tmp_path, Path(shardcheck_oracles.__file__).parents[2]):
        assert not any(str(folder) in text for text in stored)
