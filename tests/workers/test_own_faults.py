"""No finished result is lost, no process is left behind, and each message names its cause."""

import os
import random
import resource
import signal
import time

import psutil
import pytest
from msgspec.structs import replace

from shardcheck.backends.backend import Backend
from shardcheck.platforms.options import BackendOptions
from shardcheck.running import verdict
from shardcheck.storage import formats, store
from shardcheck_oracles import ops
from shardcheck_oracles.mesh import Axis, Mesh
from shardcheck_oracles.tensor import InvalidCaseError, TensorType
from support import (
    all_gone,
    free_address,
    given,
    mapped,
    mesh,
    psum_case,
    pytest_suite,
    result_count,
    saved,
    servers,
    shardcheck,
    spec,
    stand_in,
    started,
    summary,
    wait_for,
)

QUICK = ("--suite", "placement", "--workers", 1)


def running(folder, *options, cases=100_000):
    process = started("run", "--cases", cases, "--out", folder, *(options or QUICK))
    wait_for(lambda: result_count(folder) >= 3 or process.poll() is not None)
    time.sleep(random.random() / 4)
    return process


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_a_report_and_no_process(stop, tmp_path):
    process = running(tmp_path)
    children, finished = psutil.Process(process.pid).children(True), result_count(tmp_path)
    process.send_signal(stop)
    output, _ = process.communicate(timeout=60)
    assert all_gone(children)
    report = verdict.read_run(tmp_path)
    assert report.counts.total() >= finished
    assert not report.summary.complete
    if stop != signal.SIGKILL:
        assert (process.returncode, "stopped early" in output) == (130, True)
        assert sum(summary(tmp_path)["counts"].values()) == result_count(tmp_path)


@pytest.mark.parametrize("victim", ["server", pytest.param("supervisor", marks=pytest.mark.long)])
def test_a_killed_worker_costs_at_most_one_case(victim, tmp_path):
    process = running(tmp_path, cases=150)
    (server,) = wait_for(lambda: servers(process.pid))
    for doomed in [server] if victim == "server" else [server.parent(), server]:
        doomed.kill()
    output, _ = process.communicate(timeout=120)
    assert result_count(tmp_path) == 150
    # A worker that is killed between two cases costs none.
    lost = [r for r in store.read_results(tmp_path) if "SIGKILL" in r.outcome.detail]
    assert len(lost) <= 1
    assert ("did not happen again" in output) == bool(lost)


@pytest.mark.long
def test_a_killed_process_of_a_group_loses_no_result(tmp_path):
    process = running(tmp_path, "--processes", 2, "--suite", "collectives", cases=40)
    wait_for(lambda: len(found := servers(process.pid)) == 2 and not found[1].kill())
    output, _ = process.communicate(timeout=300)
    assert (result_count(tmp_path), "in process 1 of 2" in output) == (40, True), output


def test_hosts_that_a_launcher_started_follow_rank_0(tmp_path):
    address = free_address()
    case, shared = saved(psum_case(8), tmp_path / "case.json"), {"SLURM_NTASKS": "2"}
    args = ("replay", case, "--coordinator", address, "--out", tmp_path / "out")
    keyless = shardcheck(*args, env=os.environ | shared | {"SLURM_PROCID": "0"})
    assert (keyless.returncode, "SHARDCHECK_CLUSTER_KEY" in keyless.stderr) == (2, True)
    shared["SHARDCHECK_CLUSTER_KEY"] = "0123456789abcdef"
    hosts = [started(*args, env=os.environ | shared | {"SLURM_PROCID": rank}) for rank in "01"]
    outputs = [host.communicate(timeout=200)[0] for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], outputs
    found = summary(tmp_path / "out")
    assert (found["counts"], found["environment"]["processes"]) == ({"pass": 1}, 2)


def test_the_pytest_suite_merges_its_workers_results(tmp_path):
    process = pytest_suite(tmp_path, "-n", 2, "-k", "placement", "--cases", 200, "--devices", 4)
    output, _ = process.communicate(timeout=200)
    found = summary(tmp_path / "out")
    assert (process.returncode, "6 passed" in output, found["environment"]["devices"]) == (
        0,
        True,
        4,
    ), output
    assert sum(found["counts"].values()) == result_count(tmp_path / "out") >= 18


def test_collection_starts_no_backend_and_a_missing_one_is_exit_2(tmp_path):
    collecting = pytest_suite(tmp_path, "--collect-only", "--platform", "nosuch")
    assert ("tests collected" in collecting.communicate()[0], collecting.returncode) == (True, 0)
    assert not (tmp_path / "out").exists()
    process = pytest_suite(tmp_path, "-k", "donate", "--platform", "nosuch")
    assert ("nosuch" in process.communicate()[0], process.returncode) == (True, 2)


@pytest.mark.parametrize(
    "trouble", ["xdist worker killed", pytest.param("server hung", marks=pytest.mark.long)]
)
def test_the_pytest_suite_reports_whatever_happens_to_a_worker(trouble, tmp_path):
    process = pytest_suite(
        tmp_path, "-n", 2, "-k", "placement", "--cases", 4000, "--case-timeout", 4
    )
    finished = wait_for(
        lambda: (count := result_count(tmp_path)) > 40 and len(servers(process.pid)) == 2 and count
    )
    children, server = psutil.Process(process.pid).children(True), servers(process.pid)[0]
    server.suspend() if trouble == "server hung" else server.parent().parent().kill()
    output, _ = process.communicate(timeout=300)
    assert "shardcheck pytest: jax" in output, output
    assert sum(summary(tmp_path / "out")["counts"].values()) >= finished
    assert all_gone(children)


def test_a_full_disk_ends_the_run_and_keeps_what_was_written(tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    ran = shardcheck("run", *QUICK, "--out", tmp_path, preexec_fn=limit_file_size)
    assert (ran.returncode, "cannot store results" in ran.stderr) == (3, True), ran.stderr
    assert verdict.read_run(tmp_path).counts.total() == result_count(tmp_path) > 5


def test_a_folder_that_cannot_be_written_is_exit_2():
    ran = shardcheck("run", *QUICK, "--out", "/proc/shardcheck")
    assert (ran.returncode, "cannot write to /proc/shardcheck" in ran.stderr) == (2, True)


def test_of_two_runs_into_one_folder_one_is_refused(tmp_path):
    runs = [started("run", *QUICK, "--cases", 10, "--out", tmp_path) for _ in range(2)]
    outputs = [each.communicate(timeout=120)[0] for each in runs]
    assert sorted(each.returncode for each in runs) == [0, 2], outputs
    assert result_count(tmp_path) == 10

    results = tmp_path / "results.jsonl"
    whole = results.read_bytes()
    results.write_bytes(whole[:-30])
    assert verdict.read_run(tmp_path).counts.total() == 9
    results.write_bytes(whole[:30] + whole[40:])
    assert "line 1" in shardcheck("report", tmp_path).stderr


def worker_with(tmp_path, code):
    """A backend whose workers run this code whenever JAX compiles."""
    hook = f"old = jax.stages.Lowered.compile\ndef new(*a):\n {code}\n return old(*a)\n"
    variables = stand_in(tmp_path, hook + "jax.stages.Lowered.compile = new\n")
    return Backend(BackendOptions("cpu", variables=variables))


def test_a_flood_on_stderr_blocks_nothing_and_is_not_kept(tmp_path):
    with worker_with(tmp_path, "[os.write(2, b'x' * 2**20) for _ in range(200)]") as backend:
        assert backend.first.judged(psum_case()).verdict == "pass"
        assert len(backend.first.worker.output) <= 1 << 16


def test_running_out_of_memory_is_not_charged_to_the_backend(tmp_path):
    with worker_with(tmp_path, "bytearray(1 << 50)") as backend:
        outcome = backend.first.judged(psum_case())
    assert (outcome.verdict, "out of memory" in outcome.detail) == ("inconclusive", True)


def test_the_reset_command_runs_after_a_hang(tmp_path):
    reset = ("touch", str(tmp_path / "reset"))
    with Backend(BackendOptions("cpu", timeout=1, reset=reset)) as backend:
        (server,) = [
            p for p in servers(os.getpid()) if p.ppid() == backend.first.worker._process.pid
        ]
        server.suspend()
        assert backend.first.judged(psum_case()).verdict == "timeout"
    assert (tmp_path / "reset").exists()


def damaged_cases():
    text = formats.case_text(psum_case())
    enormous = replace(given([1], spec("x")), type=TensorType("s32", (1 << 40,)))
    return {
        "damaged": text[:200],
        "has format 2": text.replace('"format": 1', '"format": 2'),
        "over the limit": formats.case_text(replace(psum_case(), inputs=(enormous,))),
        "not in the mesh": formats.case_text(replace(psum_case(), mesh=mesh(y=4))),
        "Invalid enum value": text.replace('"add"', '"__import__(1)"'),
        "is damaged": "[" * 100_000,
    }


@pytest.mark.parametrize(("cause", "text"), damaged_cases().items(), ids=damaged_cases())
def test_a_bad_case_file_is_exit_2(cause, text, tmp_path):
    (tmp_path / "case.json").write_text(text)
    ran = shardcheck("replay", tmp_path / "case.json", "--out", tmp_path / "out")
    assert (ran.returncode, cause in ran.stderr) == (2, True), ran.stderr


def test_a_name_in_a_case_is_never_run(backend, tmp_path):
    name = f"a]);open(bytes({list(bytes(tmp_path / 'ran'))}),chr(119))#"
    source = given([1, 2], spec([name]))
    case = mapped(ops.AllReduce((name,), None, "add"), Mesh.over([Axis(name, 2)]), source)
    assert backend.first.judged(case).verdict == "pass"
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InvalidCaseError, match="quotes"):
        Mesh.over([Axis("'+str(1)+'", 2)]).validate()
