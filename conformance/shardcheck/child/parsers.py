"""XLA's and MLIR's own parsers. A bad file can abort them, so they run in a worker."""

import re
from collections.abc import Iterator
from typing import Any

from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir

from shardcheck.child import compat
from shardcheck.protocol.calls import Parsed

_KNOWN_DIALECTS = ("mhlo.", "sdy.", "stablehlo.", "chlo.")
_SHARDY_MOVES = (
    "sdy.reshard", "sdy.all_gather", "sdy.all_slice", "sdy.all_to_all", "sdy.all_reduce",
    "sdy.reduce_scatter", "sdy.collective_permute", "sdy.sharded_to_unreduced",
    "sdy.replicated_to_unreduced",
)  # fmt: skip


def _lenient_context() -> Any:
    context = make_ir_context()
    context.allow_unregistered_dialects = True
    return context


def _operations(operation: Any) -> Iterator[Any]:
    yield operation
    for region in operation.regions:
        for block in region.blocks:
            for inner in list(block.operations):
                yield from _operations(inner.operation)


def _is_foreign(name: str) -> bool:
    return "." in name and not name.startswith(_KNOWN_DIALECTS)


def _entries(attributes: Any) -> dict[str, Any]:
    entries = ir.DictAttr(attributes)
    return {entries[i].name: entries[i].attr for i in range(len(entries))}


def _drop_foreign_attributes(module: Any) -> None:
    """A vendor's dialect may annotate a module that is otherwise plain StableHLO."""
    for op in _operations(module.operation):
        for name in compat.attribute_names(op.attributes):
            if name in ("arg_attrs", "res_attrs"):
                kept = [
                    ir.DictAttr.get({k: v for k, v in _entries(each).items() if not _is_foreign(k)})
                    for each in op.attributes[name]
                ]
                op.attributes[name] = ir.ArrayAttr.get(kept)
            elif _is_foreign(name):
                del op.attributes[name]


def _constrain_in_place_of_moves(module: Any) -> None:
    """XLA cannot take Shardy's explicit moves. Each keeps the value, as a constraint does."""
    moves = [op for op in _operations(module.operation) if op.name in _SHARDY_MOVES]
    for op in moves:
        sharding = op.attributes["sharding" if op.name == "sdy.reshard" else "out_sharding"]
        with ir.InsertionPoint(op), ir.Location.name(op.name):
            constraint = ir.Operation.create(
                "sdy.sharding_constraint",
                [op.result.type],
                [op.operands[0]],
                {"sharding": sharding},
            )
        op.result.replace_all_uses_with(constraint.result)
        op.erase()


def _text(module: Any) -> str:
    return str(module.operation.get_asm(enable_debug_info=True))


def _functions(module: Any) -> dict[str, Any]:
    listed = [op.operation for op in module.body.operations if op.operation.name == "func.func"]
    return {ir.StringAttr(op.attributes["sym_name"]).value: op for op in listed}


def _public_functions(module: Any) -> list[str]:
    functions = _functions(module)
    public = [
        name
        for name, op in functions.items()
        if "sym_visibility" not in op.attributes
        or "private" not in str(op.attributes["sym_visibility"])
    ]
    return ["main"] if "main" in functions else public


def _with_main(text: str, name: str) -> Any:
    module = ir.Module.parse(text)
    functions = _functions(module)
    for other, op in functions.items():
        op.attributes["sym_visibility"] = ir.StringAttr.get(
            "public" if other == name else "private"
        )
    if name != "main":
        ir.SymbolTable.replace_all_symbol_uses(name, "main", module.operation)
        functions[name].attributes["sym_name"] = ir.StringAttr.get("main")
    return module


def _declared(module: Any, key: str, types: Any) -> list[str]:
    """Each argument's or result's sharding. One that has none is given replication."""
    main = _functions(module)["main"]
    meshes = [op for op in module.body.operations if op.operation.name == "sdy.mesh"]
    given = (
        list(map(_entries, main.attributes[key])) if key in main.attributes else [{} for _ in types]
    )
    found = []
    for entries, type_ in zip(given, types, strict=True):
        if not {"sdy.sharding", "mhlo.sharding"} & set(entries) and meshes:
            name = ir.FlatSymbolRefAttr.get(ir.StringAttr(meshes[0].attributes["sym_name"]).value)
            dims = ", ".join(["{}"] * len(getattr(type_, "shape", ())))
            entries["sdy.sharding"] = ir.Attribute.parse(f"#sdy.sharding<{name}, [{dims}]>")
        elif "sdy.sharding" not in entries:
            entries.setdefault("mhlo.sharding", ir.StringAttr.get("{replicated}"))
        found.append(
            str(entries.get("sdy.sharding") or ir.StringAttr(entries["mhlo.sharding"]).value)
        )
    main.attributes[key] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, given)))
    return found


def _entry(name: str, module: Any, hlo: str | None = None) -> Parsed:
    _constrain_in_place_of_moves(module)
    hlo = hlo or as_hlo(_text(module))
    signature = ir.FunctionType(_functions(module)["main"].attributes["function_type"].value)
    inputs = _declared(module, "arg_attrs", signature.inputs)
    outputs = _declared(module, "res_attrs", signature.results)
    return Parsed(name, hlo, str(module), inputs, outputs)


def _modules(source: str | bytes) -> Iterator[Any]:
    if isinstance(source, bytes):
        yield ir.Module.parse(compat.from_bytecode(source))
        return
    parts = re.split(r"^\s*// -----\s*$", source, flags=re.M)
    for place, part in enumerate(parts):
        # The parser's messages then have the file's own line numbers.
        module = ir.Module.parse("\n" * sum(each.count("\n") for each in parts[:place]) + part)
        inner = [op for op in module.body.operations if op.operation.name == "builtin.module"]
        yield from [ir.Module.parse(_text(op)) for op in inner] or [module]


def _mlir_entries(source: str | bytes) -> Iterator[Parsed]:
    with _lenient_context(), ir.Location.unknown():
        for module in _modules(source):
            _drop_foreign_attributes(module)
            for name in _public_functions(module):
                yield _entry(name, _with_main(_text(module), name))


def _hlo_entry(text: str) -> Parsed:
    printed = compat.module_text(compat.parse_hlo(text), True)
    # StableHLO that is made of these is not what JAX would have given the compiler.
    if any(mark in printed for mark in ("xla.sdy.", "sharding={mesh[", "is_scheduled=true")):
        return Parsed("main", printed)
    try:
        with _lenient_context(), ir.Location.unknown():
            return _entry("main", ir.Module.parse(as_stablehlo(printed)), printed)
    except Exception:  # StableHLO lacks some of HLO.
        return Parsed("main", printed)


def entries(source: str | bytes, kind: str) -> tuple[list[Parsed], str]:
    """Each public function of each module, or else the parser's complaint."""
    try:
        return list(_mlir_entries(source)) if kind == "mlir" else [_hlo_entry(str(source))], ""
    except Exception as error:
        return [], str(error)


def as_hlo(text: str) -> str:
    return compat.module_text(compat.mlir_to_hlo(text), True)


def as_stablehlo(text: str) -> str:
    from jax.extend.mlir import hlo_to_stablehlo

    with make_ir_context():
        proto = compat.parse_hlo(text).as_serialized_hlo_module_proto()
        return str(ir.Module.parse(hlo_to_stablehlo(proto)))
