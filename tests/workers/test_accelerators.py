"""What real accelerators ask of the harness, each against a stand-in that runs on CPU."""

import itertools
import json
import os
import socket
import subprocess
import sys
import threading
import uuid

import numpy as np
import pytest
from msgspec.structs import replace

from shardcheck.backends.backend import Backend
from shardcheck.backends.devices import DeviceLock
from shardcheck.backends.group import memberships
from shardcheck.backends.profile import read_profile
from shardcheck.errors import UsageError
from shardcheck.hlo import witness
from shardcheck.platforms import kinds
from shardcheck.platforms.options import BackendOptions
from shardcheck.qualification import mustpass
from shardcheck_generators import stream, topics
from shardcheck_oracles import coverage, ops
from shardcheck_oracles.accuracy import STANDARD
from shardcheck_oracles.expected import expected_outputs
from shardcheck_oracles.judge import judge
from shardcheck_oracles.outcome import Observation
from shardcheck_oracles.program import Step
from support import (
    case_of,
    free_address,
    given,
    mapped,
    mesh,
    psum_case,
    pytest_suite,
    saved,
    session_in,
    shardcheck,
    spec,
    stand_in,
    started,
    summary,
    wait_for,
)

KEY = {"SHARDCHECK_CLUSTER_KEY": "0123456789abcdef"}


def own_devices():
    """Keeps a test's lock apart from those of the tests beside it."""
    return {"STANDIN_VISIBLE_DEVICES": str(uuid.uuid4().int)}


def accelerator(folder, code="", platform="gpu", **options):
    variables = stand_in(folder, code, platform) | own_devices()
    return Backend(BackendOptions("cpu", variables=variables, **options))


USERS_PROGRAM = """
import jax, numpy as np, shardcheck
from jax._src import xla_bridge

taken = []
xla_bridge.register_backend_factory("card", lambda: taken.append(1), priority=900)
shardcheck.assert_conforms(lambda x: x.sum(0), np.ones((4, 2), "f"), cases=4, platform="cpu")
assert not taken and not xla_bridge.backends_are_initialized()
assert jax.numpy.ones(2).sum() == 2 and taken and jax.device_count() == 1
"""


def test_assert_conforms_leaves_the_accelerator_to_its_worker():
    ran = subprocess.run([sys.executable, "-c", USERS_PROGRAM], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


STICKY_FAULT = """
call, broken = jax.stages.Compiled.__call__, []
def faulty(compiled, *args):
    broken.extend(x for x in args if x.dtype == "float16")
    if broken:
        raise jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS")
    return call(compiled, *args)
jax.stages.Compiled.__call__ = faulty
"""


def test_a_sticky_fault_costs_one_case(tmp_path):
    cases = [psum_case(dtype=dtype) for dtype in ("s32", "f16", "s32", "f32")]
    with accelerator(tmp_path, STICKY_FAULT) as backend:
        verdicts = [backend.first.judged(case).verdict for case in cases]
    assert verdicts == ["pass", "error", "pass", "pass"]


def test_gpus_get_few_orders_of_devices(backend, tmp_path):
    def orders(target):
        cases = stream.plain_cases(list(topics.TOPICS), target, 0)
        sides = (side for draw in itertools.islice(cases, 400) for side in draw(0).sides)
        return {(s.mesh or side.mesh).devices for side in sides for s in side.shardings()}

    with accelerator(tmp_path) as gpus:
        few = orders(gpus.target)
    assert any(order != tuple(sorted(order)) for order in few)
    assert 3 * len(few) < len(orders(backend.target))


COUNTING_STARTS = """
from shardcheck.child import start
plain_start = start.start
def noted(word):
    with open(HERE / "log", "a") as log:
        log.write(word + " ")
def counting(*args):
    noted("start")
    atexit.register(lambda: (time.sleep(0.7), noted("left")))
    return plain_start(*args)
start.start = counting
"""


def test_a_worker_is_replaced_before_it_holds_too_many_communicators(tmp_path):
    orders = list(itertools.permutations(range(4)))[:8]
    with accelerator(tmp_path, COUNTING_STARTS) as backend:
        backend.first.platform = backend.first.platform._replace(most_device_lists=3)
        for order in [*orders, *[orders[-1]] * 6]:
            case = replace(psum_case(), mesh=replace(mesh(x=4), devices=order))
            assert backend.first.judged(case).verdict == "pass"
    assert (tmp_path / "log").read_text().split() == ["start", "left"] * 3


@pytest.mark.parametrize(
    ("processes", "present", "wanted", "dealt", "shared"),
    [
        (2, 8, None, [(0, 1, 2, 3), (4, 5, 6, 7)], False),
        (3, 8, None, [(0, 1), (2, 3), (4, 5)], False),
        (2, 8, 4, [(0, 1), (2, 3)], False),
        (4, 1, None, [(0,)] * 4, True),
        (4, 2, 4, [(0,), (1,), (0,), (1,)], True),
    ],
)
def test_processes_get_gpus_of_their_own_if_there_are_enough(
    processes, present, wanted, dealt, shared
):
    places = memberships("", processes, present, wanted)
    assert [each.local_devices for each in places] == dealt
    assert {each.shares_devices for each in places} == {shared}


NOTING_THE_GROUP = """
import json
initialize = jax.distributed.initialize
def noting(address, count, rank, ids, **more):
    told = [ids, os.environ.get("NCCL_HOSTID"), os.environ.get("NCCL_SOCKET_IFNAME")]
    (HERE / f"rank{rank}").write_text(json.dumps([*told, more["coordinator_bind_address"]]))
    initialize(address, count, rank, ids, **more)
jax.distributed.initialize = noting
"""


def told(folder, rank):
    return json.loads((folder / f"rank{rank}").read_text())


def test_processes_share_one_gpu_as_hosts_of_their_own(tmp_path):
    one_card = NOTING_THE_GROUP + "probe.local_devices = lambda: ('gpu', 1)\n"
    with accelerator(tmp_path, one_card, processes=2, devices=2) as backend:
        assert backend.first.judged(psum_case(2)).verdict == "pass"
    first, second = told(tmp_path, 0), told(tmp_path, 1)
    assert (first[0], second[0], first[2], second[2]) == ([0], [0], "lo", "lo")
    assert first[1] != second[1]


def test_hosts_with_given_ranks_meet_despite_an_idle_caller_and_listen_on_one_address(tmp_path):
    address, case = free_address("localhost"), saved(psum_case(6), tmp_path / "case.json")
    variables = os.environ | KEY | stand_in(tmp_path, NOTING_THE_GROUP)
    # The default of 8 devices is no multiple of 3.
    args = ("replay", case, "--coordinator", address, "--processes", 3, "--out", tmp_path / "out")
    leader = started(*args, "--rank", 0, env=variables)

    def connected():
        try:
            return socket.create_connection(("localhost", int(address.partition(":")[2])))
        except OSError:
            return None

    with wait_for(connected):
        hosts = [leader, *(started(*args, "--rank", rank, env=variables) for rank in (1, 2))]
        outputs = [host.communicate(timeout=100)[0] for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0, 0], outputs
    assert summary(tmp_path / "out")["counts"] == {"pass": 1}
    assert told(tmp_path, 0)[3].startswith("localhost:")


def test_a_backend_that_spans_hosts_needs_a_coordinator(tmp_path):
    with pytest.raises(UsageError, match=r"spans 4 processes.*--coordinator"):
        accelerator(tmp_path, "jax.process_count = lambda: 4", "tpu")


def test_pytest_joins_a_cluster(tmp_path):
    options = (
        "-k",
        "psum_scatter",
        "--cases",
        1,
        "--coordinator",
        free_address(),
        "--processes",
        2,
    )
    hosts = [pytest_suite(tmp_path, *options, "--rank", r, env=os.environ | KEY) for r in (0, 1)]
    outputs = [host.communicate(timeout=200)[0] for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], outputs
    found = summary(tmp_path / "out")
    assert (found["environment"]["processes"], found["counts"]["pass"] > 0) == (2, True)


BUSY_AT_FIRST = """
from shardcheck.child import start
free_start = start.start
def busy(*args):
    with open(HERE / "tries", "a") as tries:
        if tries.tell() < {tries}:
            tries.write("x")
            raise RuntimeError("ABORTED: The TPU is already in use by process with pid 1")
    return free_start(*args)
start.start = busy
"""


def test_a_start_waits_for_devices_that_are_being_let_go_of(tmp_path):
    with accelerator(tmp_path, BUSY_AT_FIRST.format(tries=2), "tpu") as backend:
        assert backend.first.judged(psum_case()).verdict == "pass"


@pytest.mark.long
def test_a_start_that_stays_busy_fails_one_item_and_the_run(tmp_path):
    variables = (
        os.environ | own_devices() | stand_in(tmp_path, BUSY_AT_FIRST.format(tries=5), "tpu")
    )
    process = pytest_suite(
        tmp_path, "-k", "placement", "--cases", 1, "--platform", "cpu", env=variables
    )
    output, _ = process.communicate(timeout=200)
    assert (process.returncode, "1 failed, 5 passed" in output) == (2, True), output


def test_xdist_workers_start_an_accelerator_once_each_and_leave_it_in_order(tmp_path):
    (tmp_path / "profile.toml").write_text(
        'name = "a"\n[backend]\nplatform = "cpu"\nexclusive = true'
    )
    variables = os.environ | own_devices() | stand_in(tmp_path, COUNTING_STARTS)
    options = ("-n", 2, "-k", "placement", "--cases", 1, "--profile", tmp_path / "profile.toml")
    process = pytest_suite(tmp_path, *options, env=variables)
    output, _ = process.communicate(timeout=200)
    assert (process.returncode, "6 passed" in output) == (0, True), output
    assert (tmp_path / "log").read_text().split() == ["start", "left"] * 2


@pytest.mark.parametrize(
    ("first", "second", "waits"),
    [
        ({"A_VISIBLE_DEVICES": "{0}", "LOG": "1"}, {"A_VISIBLE_DEVICES": "{0}", "LOG": "2"}, True),
        ({"A_VISIBLE_DEVICES": "{0},{1}"}, {"A_VISIBLE_DEVICES": "{1}, {2}"}, True),
        ({"A_VISIBLE_DEVICES": "{0}"}, {}, True),
        ({"A_VISIBLE_DEVICES": "{0}"}, {"A_VISIBLE_DEVICES": "GPU-8932f937"}, True),
        ({"A_VISIBLE_DEVICES": "{0},{1}"}, {"A_VISIBLE_DEVICES": "{2}"}, False),
    ],
)
def test_runs_take_turns_if_they_may_share_a_device(
    first, second, waits, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("shardcheck.backends.devices._FOLDER", tmp_path)
    held, wanted = (
        DeviceLock(BackendOptions(variables={k: v.format(0, 1, 2) for k, v in each.items()}))
        for each in (first, second)
    )
    held.acquire()
    waiting, said = threading.Thread(target=wanted.acquire), []
    waiting.start()
    wait_for(lambda: said.append(capsys.readouterr().err) or any(said) or not waiting.is_alive())
    assert (waiting.is_alive(), "waiting for another run" in "".join(said)) == (waits, waits)
    held.release()
    waiting.join()
    wanted.release()


def one_step(op, *operands):
    inputs = [given(values, spec(*[""] * np.ndim(values)), "f32") for values in operands]
    count = len(inputs)
    return case_of(mesh(x=2), inputs, [Step((count,), op, tuple(range(count)))], inputs[0].sharding)


def verdict_when_off_by(case, error, accuracy):
    (right,) = expected_outputs(case)
    found = (right.array + error(right.array)).astype("f")
    return judge(case, [Observation((({0: found, 1: found},),))], accuracy).verdict


ULP = np.finfo("f").eps
IMAGE = np.arange(1.0, 9).reshape(1, 1, 8)
WINDOW = (ops.WindowDim(3, low=1, high=1),)
CONVOLUTION = ops.Convolution("f32", "highest", WINDOW, (0, 1, 2), (0, 1, 2), (0, 1, 2))


@pytest.mark.parametrize(
    ("case", "platform", "allowed", "too_much"),
    [
        (one_step(ops.Binary("divide"), [7, 10], [3, 7]), kinds.TPU, 198, 400),
        (one_step(ops.Unary("log"), [50, 1000]), kinds.TPU, 4030, 8000),
        (one_step(ops.Binary("remainder"), [100, 31], [7, 4]), kinds.TPU, 100, 100_000),
        (one_step(CONVOLUTION, IMAGE, [[[1, 2, 3]]]), kinds.GPU, 100, 100_000),
    ],
)
def test_only_the_hardware_that_needs_a_wider_bound_gets_it(case, platform, allowed, too_much):
    def verdict(ulps, accuracy):
        return verdict_when_off_by(case, lambda right: right * ulps * ULP, accuracy)

    assert verdict(allowed, platform.accuracy) == "pass"
    assert verdict(too_much, platform.accuracy) == "mismatch"
    assert verdict(allowed, STANDARD) == verdict(allowed, kinds.TARGET.accuracy) == "mismatch"


def test_a_tpus_bounds_reach_the_verdict(tmp_path):
    rough = "div = jax.lax.div\njax.lax.div = lambda x, y: div(x, y) * (1 + 150 * 2.0**-23)"
    for platform, verdict in (("tpu", "pass"), ("gpu", "mismatch")):
        with accelerator(tmp_path, rough, platform) as backend:
            assert backend.first.judged(one_step(ops.Binary("divide"), [7], [3])).verdict == verdict


def test_a_subnormal_input_may_be_flushed_and_a_normal_one_may_not(backend):
    for op in (ops.Binary("multiply"), ops.Binary("maximum"), ops.Compare("gt")):
        case = one_step(op, [1e-40, 5], [2.0**40 if op.name == "multiply" else 0, 1])
        assert backend.first.judged(case).verdict == "pass"
    normal = one_step(ops.Binary("multiply"), [2e-38], [2.0**40])
    assert verdict_when_off_by(normal, lambda right: -right, STANDARD) == "mismatch"


NO_INTEGER_CONVOLUTIONS = """
convolve = jax.lax.conv_general_dilated
def picky(x, *args):
    if x.dtype.kind == "i":
        raise jax.errors.JaxRuntimeError("UNIMPLEMENTED: Can't lower integer convolutions")
    return convolve(x, *args)
jax.lax.conv_general_dilated = picky
"""


@pytest.mark.long
def test_a_drafted_profile_claims_what_the_backend_accepts(tmp_path):
    variables = os.environ | stand_in(tmp_path, NO_INTEGER_CONVOLUTIONS)
    (tmp_path / "profile.toml").write_text(
        shardcheck("profile", "--devices", 2, env=variables).stdout
    )
    claims = read_profile(tmp_path / "profile.toml").claims
    assert "all_to_all" in claims.collectives
    assert "ragged_all_to_all" not in claims.collectives
    assert (claims.ops.count("dot_general"), "s32" in claims.dtypes) == (1, True)
    claimed = {True: set(), False: set()}
    for case in mustpass.load().for_tier(2):
        for use in coverage.uses(case):
            if use.op == "convolution":
                claimed[use.dtype.startswith("s")].add(not claims.missing(case))
    assert (claimed[True], True in claimed[False]) == ({False}, True)


@pytest.mark.parametrize(
    "start",
    [
        "(f32[1024]{0}, f32[4]{0}) all-reduce-start(a, b)",
        "((f32[1024]{0}, f32[4]{0}), (f32[1024]{0}, f32[4]{0})) all-reduce-start(a, b)",
        "((f32[512]{0}, f32[2]{0}), (f32[1024]{0}, f32[4]{0})) all-gather-start(a, b)",
        "((f32[2048]{0}, f32[8]{0}), (f32[1024]{0}, f32[4]{0}), u32[]) reduce-scatter-start(a, b)",
    ],
)
def test_the_witness_counts_each_of_several_combined_asynchronous_collectives(start):
    line = f"  s = {start}, channel_id=1, replica_groups={{{{0,1}}}}, use_global_device_ids=true\n"
    assert [(each.group_size, each.nbytes) for each in witness.collectives(line, 2)] == [
        (2, 4096),
        (2, 16),
    ]


ONLY_ROCM = """
from jax._src import xla_bridge
xla_bridge.register_backend_factory("rocm", xla_bridge.make_cpu_client)
"""


def test_platform_gpu_takes_whichever_vendors_there_is(tmp_path):
    options = BackendOptions("gpu", variables=stand_in(tmp_path, ONLY_ROCM) | own_devices())
    with Backend(options) as backend:
        assert backend.first.judged(psum_case()).verdict == "pass"


@pytest.mark.skipif(os.access("/dev/nvidiactl", os.F_OK), reason="this machine has a GPU")
@pytest.mark.parametrize("platform", ["cuda", "gpu"])
def test_a_missing_gpu_is_named(platform):
    with pytest.raises(UsageError, match="no cuda device here"):
        Backend(BackendOptions(platform, variables=own_devices()))


SLOW_WHEN_COLD = """
call, warm = jax.stages.Compiled.__call__, []
def slow(compiled, *args):
    if "all-to-all" in compiled.as_text():
        time.sleep(1000)
    time.sleep(0 if warm else 3)
    warm.append(1)
    return call(compiled, *args)
jax.stages.Compiled.__call__ = slow
"""


@pytest.mark.long
def test_a_cold_start_is_not_taken_for_the_hang_that_is_being_shrunk(tmp_path):
    case = mapped(ops.AllToAll(("x",), None, 0, 0, True), mesh(x=2), given(range(4), spec("x")))
    negated = Step((4,), ops.Unary("negate"), (0,))
    program = replace(case.program, steps=(negated, *case.program.steps), returns=(4, 1))
    case = replace(case, program=program, outputs=case.outputs * 2)
    with accelerator(tmp_path, SLOW_WHEN_COLD, timeout=7) as backend:
        session = session_in(tmp_path / "out", backend)
        assert session.check(backend.first, psum_case())[0].verdict == "pass"
        _, (finding,) = session.check(backend.first, case)
    assert (finding.verdict, "all_to_all" in finding.ops) == ("timeout", True)
