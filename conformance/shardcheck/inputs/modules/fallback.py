"""Checks an instruction that the oracle lacks against the backend's own unsharded result."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from shardcheck.backends.worker import WorkerLostError
from shardcheck.errors import HarnessError
from shardcheck.hlo.importing import meshing
from shardcheck.hlo.importing.importer import Lacking
from shardcheck.hlo.importing.module import Module
from shardcheck.inputs.workload import Context
from shardcheck.protocol import calls
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.data import Stored, filler
from shardcheck_oracles.layout import evened
from shardcheck_oracles.mesh import Axis, Mesh, Sharding
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.rewrite import on_one_device
from shardcheck_oracles.tensor import TensorType

_SHARE_OF_MEMORY = 1 << 9
_ANNOTATIONS = ("sharding", "frontend_attributes", "metadata")


def _shape(type_: TensorType) -> str:
    return str(type_).replace("bool", "pred")


def _module_text(module: Module, lacking: Lacking, types: list[TensorType]) -> str:
    """The instruction by itself, with the reducers that it calls."""
    i, lines = lacking.instruction, ["HloModule lacking"]
    attributes = i.attributes
    for key in _ANNOTATIONS:
        attributes = attributes.replace(f", {key}={i.get(key)}", "")
    for name in dict.fromkeys(re.findall(r"(?:to_apply|select|scatter)=%?([\w.-]+)", attributes)):
        lines += [f"{name} {{", *(each.line() for each in module.importer.computations[name]), "}"]
    params = [
        f"  p{place} = {_shape(type_)} parameter({place})" for place, type_ in enumerate(types)
    ]
    operands = ", ".join(f"p{place}" for place in range(len(types)))
    root = i._replace(name="result", operands=operands, attributes=attributes, is_root=True)
    return "\n".join([*lines, "ENTRY main {", *params, root.line(), "}"])


def _split(type_: TensorType, own: Sharding | None, module: Module, mesh: Mesh) -> Sharding:
    """Its annotation, or else its longest dimension that the mesh divides."""
    if own and mesh == module.unjoined.mesh and (found := meshing.expressed(mesh, own)):
        return evened(found, type_.shape, mesh)
    whole = Sharding.replicated(type_.rank)
    dims = [dim for dim, size in enumerate(type_.shape) if size % mesh.size == 0]
    return whole.with_dim(max(dims, key=type_.shape.__getitem__), mesh.names) if dims else whole


def _case(module: Module, lacking: Lacking, context: Context) -> Case | None:
    i, types = lacking.instruction, [t for operand in lacking.operands for t in operand.types]
    nbytes = sum(type_.nbytes for type_ in (*types, *i.types))
    runnable = types and i.opcode not in ("custom-call", "rng") and "all-" not in i.opcode
    if not runnable or nbytes > context.memory // _SHARE_OF_MEMORY:
        return None
    try:
        text = context.checker.call(calls.as_stablehlo(_module_text(module, lacking, types)))
    except HarnessError, WorkerLostError:
        return None
    fits = 1 < module.unjoined.mesh.size <= context.devices
    mesh = module.unjoined.mesh if fits else Mesh.over([Axis("x", min(2, context.devices))])
    given = [
        module.importer.shardings.get(n) for operand in lacking.operands for n in operand.numbers
    ]
    inputs = tuple(
        Input(t, filler(t), _split(t, own, module, mesh))
        for t, own in zip(types, given, strict=True)
    )
    annotated = lacking.shardings or [None] * len(i.types)
    outputs = tuple(_split(t, own, module, mesh) for t, own in zip(i.types, annotated, strict=True))
    params, results = tuple(range(len(types))), tuple(range(len(types), len(types) + len(i.types)))
    op = ops.Opaque(i.opcode.replace("-", "_"), text, i.types, tuple(map(filler, i.types)))

    def made(opaque: ops.Opaque) -> Case:
        program = Program(params, (Step(results, opaque, params, source=i.name),), results)
        return Case(
            "module",
            f"{op.name}, against the backend's unsharded result",
            mesh,
            inputs,
            program,
            outputs,
        )

    alone = on_one_device(made(op))
    assert alone
    runs = context.checker.observe(alone).runs
    return (
        made(replace(op, results=tuple(Stored.of(each[0]) for each in runs[0]))) if runs else None
    )


def cases(module: Module, context: Context) -> Iterator[Case]:
    by_reason: dict[str, list[Lacking]] = {}
    for lacking in module.importer.lacking:
        by_reason.setdefault(lacking.reason, []).append(lacking)
    for reason, listed in by_reason.items():
        distinct = {(x.instruction.shape, tuple(o.types for o in x.operands)): x for x in listed}
        found = [case for lacking in distinct.values() if (case := _case(module, lacking, context))]
        yield from found
        context.note(
            f"No reference for {reason} (as at {listed[0].instruction.name}): {len(found)} of its "
            f"{len(distinct)} forms are compared with the backend's unsharded result, and "
            f"{len(distinct) - len(found)} NOT CHECKED. Elsewhere it is given generated values."
        )
        if len(found) < len(distinct):
            context.gap(f"{reason} was not checked")
