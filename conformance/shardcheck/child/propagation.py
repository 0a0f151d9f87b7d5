"""Runs Shardy's propagation by itself, and reads the shardings that it infers."""

import re
from functools import cache
from typing import Any

from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import sdy

from shardcheck.lowering.shardy import PROPAGATION_PASSES
from shardcheck_oracles.mesh import AxisRef, Sharding, SubAxis

_SIDEWAYS = """
sdy.mesh @mesh = <["x"=2, "y"=2]>
func.func @main(
    %values: tensor<8x8xf32> {{sdy.sharding = #sdy.sharding<@mesh, [{{"x"}}, {{"y"}}]>}},
    %source: tensor<8x8xi32> {{sdy.sharding = #sdy.sharding<@mesh, [{{}}, {{}}]>}},
    %low: tensor<f32>, %none: tensor<i32>) -> (tensor<8x{width}xf32>, tensor<8x{width}xi32>) {{
  %free = sdy.propagation_barrier %source allowed_direction=NONE : tensor<8x8xi32>
  %iota = stablehlo.negate %free : tensor<8x8xi32> loc("v0")
  %0:2 = {call} -> (tensor<8x{width}xf32>, tensor<8x{width}xi32>)
  return %0#0, %0#1 : tensor<8x{width}xf32>, tensor<8x{width}xi32>
}}"""
_CALLS = {
    "partial_reduce": (
        "@PartialReduce",
        4,
        "stablehlo.custom_call @PartialReduce(%values, %iota, %low, %none)"
        " : (tensor<8x8xf32>, tensor<8x8xi32>, tensor<f32>, tensor<i32>)",
    ),
    "sort": (
        "sort",
        8,
        """"stablehlo.sort"(%values, %iota) <{dimension = 1 : i64, is_stable = true}> ({
          ^bb0(%a: tensor<f32>, %b: tensor<f32>, %i: tensor<i32>, %j: tensor<i32>):
            %less = stablehlo.compare LT, %a, %b : (tensor<f32>, tensor<f32>) -> tensor<i1>
            stablehlo.return %less : tensor<i1>
        }) : (tensor<8x8xf32>, tensor<8x8xi32>)""",
    ),
}


def _axis(attribute: Any) -> AxisRef:
    axis = sdy.AxisRefAttr(attribute)
    if axis.sub_axis_info is None:
        return str(axis.name)
    part = sdy.SubAxisInfoAttr(axis.sub_axis_info)
    return SubAxis(axis.name, part.pre_size, part.size)


def read_sharding(attribute: Any) -> Sharding:
    dims = map(sdy.DimensionShardingAttr, sdy.TensorShardingAttr(attribute).dimension_shardings)
    return Sharding(tuple(tuple(map(_axis, dim.axes)) for dim in dims))


def propagated(text: str) -> dict[int, Sharding]:
    """The sharding of each op that has a value's number as its location."""
    found = {}
    with make_ir_context():
        module = ir.Module.parse(text)
        passmanager.PassManager.parse(f"builtin.module({PROPAGATION_PASSES})").run(module.operation)
        for op in module.body.operations[-1].body.blocks[0].operations:
            number = re.fullmatch(r'loc\("v(\d+)"\)', str(op.location))
            if not number or not op.operation.name.startswith("stablehlo."):
                continue
            sharding = Sharding.replicated(op.results[0].type.rank)
            if "sdy.sharding" in op.attributes:
                attribute = sdy.TensorShardingPerValueAttr(op.attributes["sdy.sharding"])
                sharding = read_sharding(attribute.shardings[0])
            found[int(number[1])] = sharding
    return found


@cache
def sideways_rule(topic: str) -> str:
    """How this Shardy passes shardings between the operands of an op that needs whole rows."""
    if topic not in _CALLS:
        return ""
    name, width, call = _CALLS[topic]
    rows, reduced = propagated(_SIDEWAYS.format(call=call, width=width))[0].dims
    if reduced:
        return f"{name}: shardings pass between operands along the reduction dimension too"
    if rows:
        return f"{name}: shardings pass between operands, but not along the reduction dimension"
    return f"{name}: no sharding passes between operands"
