from importlib.metadata import version

import pytest

from shardcheck.errors import UsageError
from shardcheck.inputs.modules import parsing
from shardcheck.inputs.modules.module import read_module
from shardcheck.inputs.modules.scaling import scaled_down
from shardcheck.triage.catalogue import entries
from shardcheck_oracles.infer import case_types
from support import DATA, shardcheck, summary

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
    for said in ("4 of 4 instructions", "1 of its 1 outputs", "in f64", "all_reduce; ", "planned"):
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
    module = read_module(parsing.parse(HLO, "hlo", "test", backend.first), "test")
    types = case_types(scaled_down(module.case))
    assert (
        max(type_.size for type_ in types.values())
        <= 2048
        < max(t.size for t in module.types.values())
    )


def test_a_partitioned_module_is_refused(backend):
    text = HLO.replace("reshape(y)", "reshape(z)").replace(
        "  heads =", "  z = f16[4096,6144] all-reduce(y), to_apply=sum\n  heads ="
    )
    with pytest.raises(UsageError, match="already partitioned"):
        read_module(parsing.parse(text, "hlo", "test", backend.first), "test")
