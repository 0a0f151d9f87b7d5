"""A script's lines for the usual case: one function, called as a person would call it."""

from collections.abc import Collection, Sequence

import numpy as np

from shardcheck.lowering.expressions import tupled
from shardcheck.lowering.functions import Writer
from shardcheck.lowering.literals import array_source, spec_source
from shardcheck_oracles.bounds import Value, all_exact
from shardcheck_oracles.case import Case
from shardcheck_oracles.infer import program_types
from shardcheck_oracles.mesh import Mesh


def fits(case: Case) -> bool:
    """Otherwise its arrays are built from parts, its outputs are sums, or it is no function."""
    ends = [*(given.sharding for given in case.inputs), *case.outputs]
    return (
        case.execution in ("jit", "eager")
        and not (case.law or case.text_as_given or case.repeats > 1)
        and all(given.placement == "device_put" for given in case.inputs)
        and not any(sharding.unreduced or sharding.mesh for sharding in ends)
    )


def _mesh(mesh: Mesh, platform: str) -> str:
    in_order = mesh.devices == tuple(range(mesh.size))
    chosen = f":{mesh.size}" if in_order else list(mesh.devices)
    devices = f"np.array(jax.devices({platform and repr(platform)}))[{chosen}]"
    grid = f"{devices}.reshape{mesh.shape}" if len(mesh.axes) > 1 else devices
    kinds = tupled([f"jax.sharding.AxisType.{axis.kind.title()}" for axis in mesh.axes])
    typed = f", axis_types={kinds}" if mesh.named("explicit") else ""
    return f"jax.set_mesh(jax.sharding.Mesh({grid}, {mesh.names}{typed}))"


def _call(case: Case, arguments: str) -> str:
    outputs = tupled([*map(spec_source, case.outputs)])
    if case.execution == "eager":
        return f"map(jax.device_put, program({arguments}), {outputs})"
    donated = tuple(place for place, given in enumerate(case.inputs) if given.donated)
    options = f", donate_argnums={donated}" * bool(donated)
    options += f", compiler_options={dict(case.compiler_options)}" * bool(case.compiler_options)
    return f"jax.jit(program, out_shardings={outputs}{options})({arguments})"


def _test(wanted: Value, *, with_type: bool) -> str:
    """Of the shard `s`."""
    right = "wanted[s.index]"
    test = f"np.array_equal(s.data, {right}, equal_nan=True)"
    if wanted.slack is not None:
        wide = "complex" if wanted.array.dtype.kind == "c" else "float"
        both = f"np.array(s.data, {wide}), {right}.astype({wide})"
        test = f"np.allclose({both}, 0, tolerance[s.index], equal_nan=True)"
        if not np.isfinite(wanted.slack).all():  # There even a NaN is right.
            test = f"not differs({both}, tolerance[s.index]).any()"
    if with_type:
        return f"(s.data.shape, s.data.dtype) == ({right}.shape, wanted.dtype) and {test}"
    return test


def _loop(found: str, wanted: Value, *, with_type: bool) -> list[str]:
    message = 'f"{s.device}: found {s.data!r}, wanted {wanted[s.index]!r}"'
    test = _test(wanted, with_type=with_type)
    return [f"for s in {found}.addressable_shards:", f"    assert {test}, {message}"]


def _checks(call: str, wanted: Sequence[Value], *, with_type: bool) -> list[str]:
    if len(wanted) > 1 and all_exact(wanted):
        listed = tupled([array_source(value.array) for value in wanted])
        loop = _loop("found", wanted[0], with_type=with_type)
        lines = [f"all_wanted = {listed}", f"for found, wanted in zip({call}, all_wanted):"]
        return lines + [f"    {line}" for line in loop]
    found = ["found"] if len(wanted) == 1 else [f"found{place}" for place in range(len(wanted))]
    lines = [f"{tupled(found)} = {call}"]
    for name, value in zip(found, wanted, strict=True):
        lines.append(f"wanted = {array_source(value.array)}")
        if value.slack is not None:
            lines.append(f"tolerance = {array_source(value.slack)}")
        lines += _loop(name, value, with_type=with_type)
    return lines


def source(
    case: Case,
    wanted: Sequence[Value],
    retried: Collection[str] | None,
    platform: str,
    *,
    with_type: bool,
) -> str:
    writer = Writer(program_types(case), retried)
    function = writer.function("program", case.program, case.mesh)
    names = writer.names(case.program.params)
    lines = [
        _mesh(case.mesh, platform),
        *["retried = []"] * any("retried" in line for line in function),
        "",
        *function,
        "",
    ]
    for name, given in zip(names, case.inputs, strict=True):
        data = array_source(given.content(case.mesh))
        lines.append(f"{name} = jax.device_put({data}, {spec_source(given.sharding)})")
    lines += _checks(_call(case, ", ".join(names)), wanted, with_type=with_type)
    return "\n".join(lines) + "\n"
