import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest
from msgspec.structs import replace

from shardcheck.hlo.importing.module import read_module
from shardcheck.inputs.modules import original, parsing
from shardcheck.inputs.modules.scaling import scaled_down
from shardcheck.inputs.workload import Context
from shardcheck.storage import store
from shardcheck.triage.catalogue import entries
from shardcheck_oracles.expected import expected_outputs
from shardcheck_oracles.infer import case_types
from support import DATA, shardcheck, spec, summary

HLO = """HloModule step, num_partitions=4

sum {
  a = f16[] parameter(0)
  b = f16[] parameter(1)
  ROOT c = f16[] add(a, b)
}

ENTRY main {
  x = f16[4096,2048] parameter(0), sharding={devices=[2,2]0,2,1,3}
  w = f16[2048,6144] parameter(1), sharding={devices=[2,1,2]<=[4] last_tile_dim_replicate}
  y = f16[4096,6144] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  heads = f16[4096,96,64] reshape(y)
  half = f16[4096,96,32] slice(heads), slice={[0:4096], [0:96], [32:64]}
  zero = f16[] constant(0)
  ROOT out = f16[96,32] reduce(half, zero), dimensions={0}, to_apply=sum, sharding={replicated}
}
"""
MLIR = """module @m {
  sdy.mesh @mesh = <["x"=2, "y"=2]>
  func.func @main(%a: tensor<8x4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}, {"y"}]>}) -> tensor<4x4xf32> {
    %t = stablehlo.tan %a : tensor<8x4xf32>
    %0 = sdy.manual_computation(%t) in_shardings=[<@mesh, [{"x"}, {}]>] out_shardings=[<@mesh, [{}, {}]>] manual_axes={"x"} (%b: tensor<4x4xf32>) {
      %1 = "stablehlo.all_reduce"(%b) <{channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>, replica_groups = dense<[[0, 2], [1, 3]]> : tensor<2x2xi64>, use_global_device_ids}> ({
      ^bb0(%p: tensor<f32>, %q: tensor<f32>):
        %2 = stablehlo.add %p, %q : tensor<f32>
        stablehlo.return %2 : tensor<f32>
      }) : (tensor<4x4xf32>) -> tensor<4x4xf32>
      sdy.return %1 : tensor<4x4xf32>
    } : (tensor<8x4xf32>) -> tensor<4x4xf32>
    return %0 : tensor<4x4xf32>
  }
}
"""  # noqa: E501


def checked(tmp_path, text, *options):
    (tmp_path / "input.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return shardcheck(
        "check", tmp_path / "input.txt", "--workers", 1, "--out", tmp_path / "out", *options
    )


def test_a_pasted_module_is_checked_by_instruction_and_whole(tmp_path):
    ran = checked(tmp_path, f"Look at this:\n\n{HLO}\nThanks!".replace("\n", "\r\n"))
    assert ran.returncode == 0, ran.stdout + ran.stderr
    for said in ("4 of 4 instructions", "In its own types", "In f64", "all_reduce; ", "planned"):
        assert said in ran.stdout
    assert summary(tmp_path / "out")["environment"]["devices"] == 4


def test_a_manual_region_and_an_op_without_a_reference(tmp_path):
    ran = checked(tmp_path, MLIR)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "No reference for tan" in ran.stdout
    assert "1 of its 1 forms are compared with the backend's unsharded result" in ran.stdout


@pytest.mark.parametrize("text", [HLO, MLIR], ids=["hlo", "mlir"])
def test_a_planted_fault_is_caught(text, tmp_path, needs_hook):
    assert checked(tmp_path, text, "--plant", "all-reduce-one-bad-replica").returncode == 1


def test_a_model_that_computes_wrong_numbers_fails_though_the_fault_is_known(tmp_path):
    ran = checked(tmp_path, (DATA / "wrong_slice.mlir").read_text())
    if not entries.ENTRIES["strided-slice-wrong-start"].was_seen_in(version("jax")):
        pytest.skip("this JAX computes it rightly")
    assert ran.returncode == 1, ran.stdout + ran.stderr
    assert "strided-slice-wrong-start" in ran.stdout
    assert "replicate the op's operands" in ran.stdout


def test_a_model_of_which_nothing_was_checked_is_unproved(tmp_path):
    ran = checked(tmp_path, (DATA / "only_custom_calls.mlir").read_text())
    assert (ran.returncode, "my_attention" in ran.stdout) == (3, True), ran.stdout + ran.stderr


def test_too_few_devices_fold_the_mesh(tmp_path):
    ran = checked(tmp_path, HLO, "--devices", 2)
    assert (ran.returncode, "Folded" in ran.stdout) == (0, True)


BAD = {
    "is empty": "\n",
    "is not UTF-8": b"\xff\xfe\x00\x01",
    "is binary": "a\0b",
    "is not an HLO": "name,value\na,1\n",
    "line 13": HLO[: HLO.index("reshape(y)") + 9],
    "line 10, x": HLO.replace("0,2,1,3", "0,2,1,1"),
    "x: its tiles are not of rank 2": HLO.replace("[2,2]0,2,1,3", "[2,1,2]0,2,1,3"),
    "[4096,96,65]": HLO.replace("[4096,96,64] reshape", "[4096,96,65] reshape"),
    "line 4": MLIR.replace("stablehlo.tan", "vendor.tan"),
    "deeper than": HLO.replace("ENTRY", "(" * 300 + "\nENTRY"),
}


@pytest.mark.parametrize(("cause", "text"), BAD.items(), ids=BAD)
def test_a_bad_file_is_exit_2_with_its_cause(cause, text, tmp_path):
    ran = checked(tmp_path, text)
    assert (ran.returncode, cause in ran.stderr) == (2, True), ran.stderr


def test_scaling_keeps_each_shape_equation_and_sharding(backend):
    module = read_module(parsing.parse(HLO, "hlo", "test", backend.first)[0].hlo, "test")
    types = case_types(scaled_down(module.case))
    assert (
        max(type_.size for type_ in types.values())
        <= 2048
        < max(t.size for t in module.types.values())
    )


def topics(folder):
    return {result.topic: result for result in store.read_results(folder / "out")}


@pytest.mark.parametrize(
    ("name", "topic"),
    [
        ("already_partitioned.hlo", "all_gather"),
        ("no_header.hlo", "negate"),
        ("no_main.mlir", "whole, as given"),
        ("two_modules.mlir", "whole, as given"),
        ("sdy_reshard.mlir", "reshard, through Shardy's passes"),
        ("sdy_collective.mlir", "reshard, through Shardy's passes"),
    ],
)
def test_each_form_of_a_module_is_checked(name, topic, tmp_path):
    ran = checked(tmp_path, (DATA / name).read_text())
    assert (ran.returncode, topics(tmp_path)[topic].verdict) == (0, "pass"), ran.stdout + ran.stderr
    assert ("2. main" in ran.stdout) == name.startswith("two")


def test_an_unreduced_result_is_checked_as_annotated(tmp_path):
    ran = checked(tmp_path, (DATA / "unreduced_result.mlir").read_text())
    given = topics(tmp_path)["whole, as given"]
    assert (ran.returncode, given.verdict, given.case.outputs[0].unreduced) == (0, "pass", ("x",))
    assert given.outcome.witnesses[0].collectives == ()


def test_the_text_as_given_is_what_is_compiled(backend):
    (parsed,) = parsing.parse((DATA / "no_main.mlir").read_text(), "mlir", "test", backend.first)
    module, context = read_module(parsed.hlo, "test"), Context(backend.first, 1 << 30, *[print] * 3)
    case = original.as_given(parsed, module, context)
    other = case.compiled_from(parsed.stablehlo.replace("dims = [0]", "dims = []"))
    assert [backend.first.judged(each).verdict for each in (case, other)] == ["pass", "mismatch"]
    assert replace(other, outputs=(spec("x"),)).text_as_given is None


@pytest.mark.parametrize(
    ("direction", "operands", "wanted"),
    [("LT", "a, b", [1, 3, 0, 2]), ("GT", "a, b", [0, 2, 3, 1]), ("LT", "b, a", [0, 2, 3, 1])],
)
def test_a_sort_keeps_its_comparator(direction, operands, wanted, backend):
    text = f"""HloModule m
    less {{
      a = s32[] parameter(0)
      b = s32[] parameter(1)
      i = s32[] parameter(2)
      j = s32[] parameter(3)
      ROOT c = pred[] compare({operands}), direction={direction}
    }}
    ENTRY e {{
      keys = s32[4] constant({{7, 1, 7, 2}})
      p = s32[4] parameter(0)
      ROOT s = (s32[4], s32[4]) sort(keys, p), dimensions={{0}}, is_stable=true, to_apply=less
    }}"""
    case = read_module(parsing.parse(text, "hlo", "test", backend.first)[0].hlo, "test").case
    assert (expected_outputs(case)[1].array - 1).tolist() == wanted


def test_a_partitioned_modules_collectives_catch_a_planted_fault(tmp_path, needs_hook):
    text = (DATA / "already_partitioned.hlo").read_text()
    assert checked(tmp_path, text, "--plant", "all-gather-reversed").returncode == 1


SAVING = """
import gzip, io, pathlib, jax, numpy as np
from jax.sharding import NamedSharding, PartitionSpec as P
mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))
x = jax.device_put(np.ones((4, 8), "f"), NamedSharding(mesh, P("data", "model")))
f = jax.jit(lambda x: (x - x.sum(1, keepdims=True)).T)
f(x)
pathlib.Path("m.mlir.gz").write_bytes(gzip.compress(f.lower(x).as_text().encode()))
pathlib.Path("exported").write_bytes(jax.export.export(f)(x).serialize())
with open("m.mlirbc", "wb") as file:
    f.lower(x).compiler_ir().operation.write_bytecode(file)
"""


@pytest.fixture(scope="module")
def saved_by_jax(tmp_path_factory):
    pytest.importorskip("flatbuffers")
    folder = tmp_path_factory.mktemp("saved")
    variables = {"XLA_FLAGS": "--xla_dump_to=dump", "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run(
        [sys.executable, "-c", SAVING], cwd=folder, env=os.environ | variables, check=True
    )
    return folder


@pytest.mark.parametrize("name", ["m.mlir.gz", "exported", "m.mlirbc", "dump"])
def test_what_jax_saves_is_checked_under_its_own_axis_names(name, saved_by_jax, tmp_path):
    ran = shardcheck("check", saved_by_jax / name, "--workers", 1, "--out", tmp_path / "out")
    assert (ran.returncode, "data=2 model=2" in ran.stdout) == (0, True), ran.stdout + ran.stderr
    topic = "optimized, in simulation" if name == "dump" else "whole, as given"
    assert topics(tmp_path)[topic].verdict == "pass"


def test_a_dump_whose_optimized_module_is_wrong_fails(saved_by_jax, tmp_path):
    folder = shutil.copytree(saved_by_jax / "dump", tmp_path / "dump")
    (path,) = folder.glob("*lambda*after_optimizations.txt")
    path.write_text(path.read_text().replace(" subtract(", " add("))
    ran = shardcheck("check", folder, "--workers", 1, "--out", tmp_path / "out")
    assert (ran.returncode, topics(tmp_path)["optimized, in simulation"].verdict) == (1, "mismatch")


UPDATE = """module @m {
  sdy.mesh @mesh = <["x"=2]>
  func.func @main(%a: tensor<16xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x"}]>}, %b: tensor<1xf32>, %i: tensor<i32>) -> tensor<16xf32> {
    %0 = stablehlo.dynamic_update_slice %a, %b, %i {vendor.tile = 4} : (tensor<16xf32>, tensor<1xf32>, tensor<i32>) -> tensor<16xf32> loc("cache.py":7:1)
    return %0 : tensor<16xf32>
  }
}
"""  # noqa: E501


@pytest.mark.parametrize(("options", "status"), [((), 0), (("--strict",), 1)])
def test_an_exposure_has_its_line_and_condition_and_fails_only_if_strict(options, status, tmp_path):
    ran = checked(tmp_path, UPDATE, *options)
    assert ran.returncode == status, ran.stdout + ran.stderr
    assert "dynamic_update_slice at cache.py:7, if its start passes 15" in ran.stdout
    assert "clamp the start yourself" in ran.stdout
