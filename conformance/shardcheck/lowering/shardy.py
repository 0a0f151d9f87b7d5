"""Cases as MLIR with Shardy's annotations and collectives, which JAX itself never emits."""

from collections.abc import Sequence

from msgspec.structs import replace

from shardcheck_oracles import layout, ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.mesh import Axes, AxisRef, Mesh, Sharding, SubAxis, axes_text
from shardcheck_oracles.program import Step
from shardcheck_oracles.tensor import DType, InvalidCaseError, TensorType

PROPAGATION_PASSES = "sdy-import-pipeline,sdy-user-priority-propagate"
"""The export passes are left out: they may reshard an op's result on the way to its annotation."""

_ELEMENTS: dict[DType, str] = {
    "bool": "i1",
    "c64": "complex<f32>",
    "c128": "complex<f64>",
    "f8e4m3fn": "f8E4M3FN",
    "f8e5m2": "f8E5M2",
}


def type_text(type_: TensorType) -> str:
    name = type_.dtype
    element = _ELEMENTS.get(name) or {"s": "i", "u": "ui"}.get(name[0], name[0]) + name[1:]
    return f"tensor<{''.join(f'{size}x' for size in type_.shape)}{element}>"


def _merged(axes: Axes, mesh: Mesh) -> Axes:
    """Shardy wants each sub-axis as large as it can be."""
    spans: list[SubAxis] = []
    for span in map(mesh.span, axes):
        last = spans[-1] if spans else None
        if last and last.name == span.name and last.pre_size * last.size == span.pre_size:
            spans[-1] = replace(last, size=last.size * span.size)
        else:
            spans.append(span)
    return tuple(span.name if span == mesh.span(span.name) else span for span in spans)


def sharding_text(sharding: Sharding, mesh: Mesh) -> str:
    dims = tuple(_merged(axes, mesh) for axes in sharding.dims)
    unreduced = _merged(mesh.ordered(sharding.unreduced), mesh)
    return f"<@mesh, {replace(sharding, dims=dims, unreduced=unreduced)}>"


def mesh_text(mesh: Mesh) -> str:
    axes = ", ".join(f'"{axis.name}"={axis.size}' for axis in mesh.axes)
    return f"sdy.mesh @mesh = <[{axes}]>"


def _collective(via: str, x: str, source: Sharding, target: Sharding, mesh: Mesh) -> str:
    def listed(longer: Sharding, shorter: Sharding) -> list[str]:
        pairs = zip(longer.dims, shorter.dims, strict=True)
        return [axes_text(_merged(axes[len(prefix) :], mesh)) for axes, prefix in pairs]

    def difference(one: Axes, other: Axes) -> str:
        return axes_text(_merged(mesh.ordered(set[AxisRef](one) - set(other)), mesh))

    lost, gained = listed(source, target), listed(target, source)
    match via:
        case "all_gather" | "sharded_to_unreduced":
            axes = f"[{', '.join(lost)}]"
        case "all_slice" | "reduce_scatter":
            axes = f"[{', '.join(gained)}]"
        case "all_to_all":
            moved = max(lost, key=len)
            axes = f"[{moved}: {lost.index(moved)}->{gained.index(moved)}]"
        case "all_reduce":
            axes = difference(source.unreduced, target.unreduced)
        case "replicated_to_unreduced":
            axes = difference(target.unreduced, source.unreduced)
        case "collective_permute":
            axes = ""
        case _:
            return f"sdy.reshard {x} {sharding_text(target, mesh)}"
    return f"sdy.{via} {axes} {x} out_sharding={sharding_text(target, mesh)}"


def _operation(op: ops.Op, args: Sequence[str], zero: str) -> str:
    """An op in its custom form, up to where its attributes go."""
    listed = ", ".join(args)
    match op:
        case ops.Unary() | ops.Binary():
            return f"stablehlo.{op.kind} {listed}"
        case ops.Reshape():
            return f"stablehlo.reshape {listed}"
        case ops.Transpose():
            return f"stablehlo.transpose {listed}, dims = {list(op.permutation)}"
        case ops.BroadcastInDim():
            return f"stablehlo.broadcast_in_dim {listed}, dims = {list(op.dims)}"
        case ops.Concatenate():
            return f"stablehlo.concatenate {listed}, dim = {op.dim}"
        case ops.OptimizationBarrier():
            return f'"stablehlo.optimization_barrier"({listed})'
        case ops.Reduce(kinds=("add",)):
            return (
                f"stablehlo.reduce({listed} init: {zero}) applies stablehlo.add "
                f"across dimensions = {list(op.dims)}"
            )
        case ops.DotGeneral():
            return (
                f"stablehlo.dot_general {listed}, "
                f"batching_dims = {list(op.lhs_batching)} x {list(op.rhs_batching)}, "
                f"contracting_dims = {list(op.lhs_contracting)} x {list(op.rhs_contracting)}, "
                "precision = [HIGHEST, HIGHEST]"
            )
    raise InvalidCaseError(f"{op.name} cannot be written for Shardy's own passes")


def _signature(names: Sequence[str], types: Sequence[str], shardings: Sequence[str]) -> str:
    return ", ".join(
        f"{name}{type_} {{sdy.sharding = #sdy.sharding{sharding}}}"
        for name, type_, sharding in zip(names, types, shardings, strict=True)
    )


def _main(
    types: Sequence[Sequence[str]], shardings: Sequence[Sequence[str]], params: Sequence[str]
) -> str:
    inputs = _signature([f"{param}: " for param in params], types[0], shardings[0])
    outputs = _signature([""] * len(types[1]), types[1], shardings[1])
    return f"func.func @main({inputs}) -> ({outputs}) {{"


def module_text(case: Case) -> str:
    """Each op's location is the number of its result, which survives the passes."""
    mesh, types, program = case.mesh, case_types(case), case.program
    known = {value: i.sharding for value, i in zip(program.params, case.inputs, strict=True)}

    def lines(step: Step) -> list[str]:
        (value,), target = step.results, step.sharding()
        args = [f"%v{operand}" for operand in step.operands]
        result = type_text(types[value])
        if target:
            known[value] = target
        if isinstance(step.op, ops.Reshard) and target:
            if case.execution == "shardy_propagation":
                constraint = f"sdy.sharding_constraint {args[0]} {sharding_text(target, mesh)}"
                return [f"%v{value} = {constraint} : {result}"]
            source = known.get(step.operands[0], target)
            return [
                f"%v{value} = {_collective(step.op.via, args[0], source, target, mesh)} : {result}"
            ]
        operands = [type_text(types[operand]) for operand in step.operands]
        before = []
        if isinstance(step.op, ops.Reduce):
            operands.append(type_text(types[value].shaped(())))
            before.append(f"%zero{value} = stablehlo.constant dense<0.0> : {operands[-1]}")
        text = _operation(step.op, args, f"%zero{value}")
        if target:
            text += f" {{sdy.sharding = #sdy.sharding_per_value<[{sharding_text(target, mesh)}]>}}"
        return [
            *before,
            f'%v{value} = {text} : ({", ".join(operands)}) -> {result} loc("v{value}")',
        ]

    body = [line for step in program.steps for line in lines(step)]
    returned = [f"%v{value}" for value in program.returns]
    outputs = [type_text(types[value]) for value in program.returns]
    if case.execution == "shardy_propagation":
        # The outputs' shardings must not flow back into what is being checked.
        for index, (name, type_) in enumerate(zip(returned, outputs, strict=True)):
            body.append(
                f"%out{index} = sdy.propagation_barrier {name} allowed_direction=NONE : {type_}"
            )
        returned = [f"%out{index}" for index in range(len(returned))]
    head = _main(
        [[type_text(given.type) for given in case.inputs], outputs],
        [
            [sharding_text(s, mesh) for s in each]
            for each in ([i.sharding for i in case.inputs], case.outputs)
        ],
        [f"%v{value}" for value in program.params],
    )
    body.append(f"return {', '.join(returned)} : {', '.join(outputs)}")
    return "\n".join([mesh_text(mesh), head, *(f"  {line}" for line in body), "}\n"])


def wrapper_text(case: Case) -> str:
    """A `main` that calls `@local` on each device, with all buffers stacked in mesh order."""
    mesh, types = case.mesh, case_types(case)
    ends = (
        [(given.type, given.sharding) for given in case.inputs],
        [(types[v], s) for v, s in zip(case.program.returns, case.outputs, strict=True)],
    )
    shards = [[t.shaped(layout.shard_shape(t.shape, s, mesh)) for t, s in end] for end in ends]
    local, one, stacked = (
        [[type_text(t.shaped((*lead, *t.shape))) for t in end] for end in shards]
        for lead in ((), (1,), (mesh.size,))
    )
    specs = [
        [sharding_text(Sharding((mesh.names, *[()] * t.rank)), mesh) for t in end] for end in shards
    ]
    ins, outs = (range(len(end)) for end in shards)

    def joined(template: str, indices: range) -> str:
        return ", ".join(template.format(i) for i in indices)

    return "\n".join(
        [
            mesh_text(mesh),
            _main(stacked, specs, [f"%all{i}" for i in ins]),
            f"  {joined('%result{}', outs)} = sdy.manual_computation({joined('%all{}', ins)})",
            f"      in_shardings=[{', '.join(specs[0])}] out_shardings=[{', '.join(specs[1])}]",
            f"      manual_axes={axes_text(mesh.names)}",
            f"      ({', '.join(f'%own{i}: {one[0][i]}' for i in ins)}) {{",
            *(
                f"    %in{i} = stablehlo.reshape %own{i} : ({one[0][i]}) -> {local[0][i]}"
                for i in ins
            ),
            f"    {joined('%out{}', outs)} = func.call @local({joined('%in{}', ins)})",
            f"        : ({', '.join(local[0])}) -> ({', '.join(local[1])})",
            *(
                f"    %back{i} = stablehlo.reshape %out{i} : ({local[1][i]}) -> {one[1][i]}"
                for i in outs
            ),
            f"    sdy.return {joined('%back{}', outs)} : {', '.join(one[1])}",
            f"  }} : ({', '.join(stacked[0])}) -> ({', '.join(stacked[1])})",
            f"  return {joined('%result{}', outs)} : {', '.join(stacked[1])}",
            "}\n",
        ]
    )


def needed_ops(case: Case) -> set[str]:
    """The ops that Shardy must be able to lower for this side."""
    if case.text_as_given:  # It has unreduced values.
        return {"sharded_to_unreduced"}
    needed = {"all_gather"}
    for step in case.program.steps:
        sharding = step.sharding()
        if isinstance(step.op, ops.Reshard):
            needed.add(step.op.via)
        elif sharding and sharding.unreduced:
            # Versions that lack this op abort on any other unreduced result.
            needed.add("sharded_to_unreduced")
    return needed
