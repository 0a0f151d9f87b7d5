"""Small cases, and ways to run the command line, that several tests share."""

import itertools
import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

from shardcheck.running.session import Session, new_summary
from shardcheck.storage import formats, store
from shardcheck_generators import stream, topics
from shardcheck_generators.target import Target
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.data import Counting, Stored
from shardcheck_oracles.mesh import Axis, Mesh, Sharding
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.run import Environment, Plan
from shardcheck_oracles.scope import SUITES
from shardcheck_oracles.tensor import NUMPY, TensorType

COMMAND = [sys.executable, "-m", "shardcheck"]
ENVIRONMENT = Environment("0.12.2", "0.12.2", "cpu", "shardy", 8, builtin_cpu=True)
DATA = Path(__file__).with_name("data")
REAL_INPUTS = Path(os.environ.get("SHARDCHECK_REAL_INPUTS", "/nonexistent"))


def mesh(kind="auto", **sizes):
    return Mesh.over(Axis(name, size, kind) for name, size in sizes.items())


def spec(*dims, **more):
    return Sharding(tuple(tuple(axes) for axes in dims), **more)


def given(values, sharding, dtype="s32"):
    array = np.array(values, NUMPY[dtype])
    return Input(TensorType.of(array), Stored.of(array), sharding)


def scalar(number, value, dtype="s32"):
    data = Stored.of(np.array(value, NUMPY[dtype]))
    return Step((number,), ops.Constant(TensorType(dtype, ()), data))


def case_of(on, inputs, steps, output):
    program = Program(tuple(range(len(inputs))), tuple(steps), steps[-1].results)
    return Case("programs", "test", on, tuple(inputs), program, (output,))


def mapped(op, on, source, result=None, axes=None, check_vma=False):
    """One collective in a `shard_map`."""
    result = result or source.sharding
    body = Program((2,), (Step((3,), op, (2,)),), (3,))
    outer = ops.ShardMap(axes or on.names, (source.sharding,), (result,), check_vma)
    return case_of(on, [source], [Step((1,), outer, (0,), regions=(body,))], result)


def psum_case(devices=4, dtype="s32"):
    source = Input(TensorType(dtype, (2 * devices,)), Counting(), spec("x"))
    return mapped(ops.AllReduce(("x",), None, "add"), mesh(x=devices), source)


def generated(count, suites=SUITES, seed=0, target=None):
    drawn = stream.plain_cases(topics.in_suites(suites), target or Target(), seed)
    return [draw(0) for draw in itertools.islice(drawn, count)]


def session_in(folder, backend, strict=False):
    started = new_summary(backend, "run", Plan(), 0, strict=strict)
    return Session(backend, store.RunWriter(folder, started))


def saved(case, path):
    path.write_text(formats.case_text(case))
    return path


def shardcheck(*args, **options):
    command = [*COMMAND, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def started(*args, **options):
    command = [*COMMAND, *map(str, args)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def result_count(folder):
    return sum(path.read_bytes().count(b"\n") for path in Path(folder).rglob("results.jsonl"))


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


def servers(pid):
    """The processes below `pid` that run JAX: each is the child of a supervisor."""
    import psutil

    def is_worker(process):
        try:
            return "shardcheck.child.serve" in process.cmdline()
        except psutil.Error:
            return False

    found = psutil.Process(pid).children(recursive=True)
    return sorted(
        (p for p in found if is_worker(p) and is_worker(p.parent())), key=lambda p: p.ppid()
    )


def all_gone(processes):
    import psutil

    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_for(lambda: all(map(gone, processes)), 20)


def stand_in(folder, code, platform=None):
    """Variables that make workers run this code as they start, and take CPU for this platform."""
    if platform:
        code = f"probe.platform_name = lambda: {platform!r}\n{textwrap.dedent(code)}"
    head = "import atexit, os, pathlib, time\nimport jax\nfrom shardcheck.child import probe\n"
    head += f"HERE = pathlib.Path({str(folder)!r})\n"
    body = textwrap.indent(head + textwrap.dedent(code), "    ")
    guard = "import sys\nif 'shardcheck.child.serve' in sys.orig_argv:\n"
    Path(folder, "sitecustomize.py").write_text(guard + body)
    return {"PYTHONPATH": str(folder)}


PLANTING = """
from shardcheck.child import planted, start
plain_start = start.start
start.start = lambda *args: (plain_start(*args), planted.plant_fault({name!r}))[0]
"""


def under_stock(folder, code):
    """The environment of a command whose every worker runs this code, and passes for stock JAX."""
    return os.environ | stand_in(folder, code)


def pytest_suite(folder, *options, **settings):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--pyargs",
        "shardcheck.suite",
        "-p",
        "no:cacheprovider",
    ]
    return subprocess.Popen(
        [*command, "--out", str(folder / "out"), *map(str, options)],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **settings,
    )


def free_address(host="127.0.0.1"):
    with socket.create_server((host, 0)) as probe:
        return f"{host}:{probe.getsockname()[1]}"
