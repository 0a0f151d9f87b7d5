"""The cases that keep what lowering a module again would lose."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from shardcheck.hlo.importing import meshing
from shardcheck.hlo.importing.module import Module
from shardcheck.hlo.shardings import hlo_shardings, named_mesh, shardy_shardings
from shardcheck.inputs.modules import instructions, values
from shardcheck.inputs.workload import Context
from shardcheck.protocol.calls import Parsed
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.expected import expected_outputs
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.measuring import FEW_SAMPLES
from shardcheck_oracles.mesh import Mesh, Sharding
from shardcheck_oracles.rewrite import renumbered
from shardcheck_oracles.tensor import InvalidCaseError, TensorType, require

BYTES_PER_ELEMENT = 64
"""Of the budget, for each element of each value: the oracle keeps all of them, with slack."""
_COMPILED_CALLS = (
    "Sharding",
    "SPMDFullToShardShape",
    "SPMDShardToFullShape",
    "mhlo.topk",
    "mhlo.erf",
)


def _declared(
    texts: Sequence[str], types: Sequence[TensorType], parsed: Parsed, mesh: Mesh
) -> list[Sharding]:
    found = re.findall(r"sdy\.mesh @([\w.]+) = <(.*?)>", parsed.stablehlo)
    meshes = {name: named_mesh(text) for name, text in found}
    require(len(texts) == len(types), "it takes or gives tuples")
    shardings = []
    for text, type_ in zip(texts, types, strict=True):
        is_shardy = text.startswith("#")
        (own,) = shardy_shardings(text, meshes) if is_shardy else hlo_shardings(text, [type_.rank])
        sharding = own and meshing.expressed(mesh, own)
        require(
            sharding and "?" not in text and "maximal" not in text,
            f"{text} is not a fixed layout on {mesh}",
        )
        assert sharding
        shardings.append(sharding)
    return shardings


def true_size(module: Module, context: Context) -> Case:
    """With data, on the mesh whose axes its annotations are read on."""
    elements = sum(type_.size for type_ in module.types.values())
    require(elements * BYTES_PER_ELEMENT <= context.memory, "it does not fit the memory budget")
    require(not module.importer.lacking, "the oracle lacks one of its ops")
    return replace(values.with_model_data(module.unjoined), measured=True)


def _as_given(parsed: Parsed, module: Module, context: Context) -> Case:
    require(parsed.stablehlo, "it is not plain StableHLO")
    calls = set(re.findall(r"custom_call @([\w.]+)", parsed.stablehlo)) - set(_COMPILED_CALLS)
    require(not calls, f"it calls {', '.join(sorted(calls))}")
    case = true_size(module, context)
    require(1 < case.mesh.size <= context.devices, f"its mesh has {case.mesh.size} devices")
    given = _declared(parsed.input_shardings, [i.type for i in case.inputs], parsed, case.mesh)
    require(not any(sharding.unreduced for sharding in given), "it takes unreduced values")
    types = [module.types[value] for value in case.program.returns]
    outputs = tuple(_declared(parsed.output_shardings, types, parsed, case.mesh))
    inputs = tuple(replace(old, sharding=new) for old, new in zip(case.inputs, given, strict=True))
    case = renumbered(replace(case, topic="whole, as given", inputs=inputs, outputs=outputs))
    require(case.mesh.devices == tuple(range(case.mesh.size)), "its devices are not in order")
    case_types(case)
    expected_outputs(case, context.checker.platform.accuracy, FEW_SAMPLES)
    return case.compiled_from(parsed.stablehlo)


def _through_shardy(case: Case, text: str, context: Context) -> Case | None:
    """Its passes lower only a module that needs no reshard, so a failure here proves nothing."""
    text = text.replace("func.func public @main", "func.func @main")
    case = replace(case, execution="shardy_ops").compiled_from(text)
    if context.checker.judged(case).verdict == "pass":
        return case
    context.gap("its unreduced values could not be checked as annotated on this JAX")
    return None


def as_given(parsed: Parsed, module: Module, context: Context) -> Case | None:
    """The module's own text, at its true size, under the partitioner that it is written for."""
    try:
        case = _as_given(parsed, module, context)
    except InvalidCaseError as error:
        context.note(f"It is only lowered again, and not compiled as given, since {error}.")
        return None
    # Where Shardy lowers unreduced values by itself, XLA aborts on them.
    is_for_shardy = "sharded_to_unreduced" in context.checker.environment.shardy_ops
    if is_for_shardy and "unreduced=" in parsed.stablehlo:
        return _through_shardy(case, parsed.stablehlo, context)
    return case


def shardy_moves(module: Module) -> Iterator[Case]:
    """Each of Shardy's reshards and collectives by itself, for its own passes to lower."""
    steps = [
        step
        for step in module.case.program.steps
        if isinstance(step.op, ops.Reshard) and step.source.startswith("sdy.") and step.sharding()
    ]
    for case in instructions.each_alone(module.case, module.types, steps):
        yield replace(
            instructions.without_sources(case),
            topic="reshard, through Shardy's passes",
            execution="shardy_ops",
        )
