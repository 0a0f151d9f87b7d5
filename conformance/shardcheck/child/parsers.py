"""XLA's and MLIR's own parsers. A bad file can abort them, so they run in a worker."""

from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir

from shardcheck.child import compat


def _without_foreign_attributes(text: str) -> str:
    """A vendor's dialect may annotate a module that is otherwise plain StableHLO."""
    with make_ir_context() as context:
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(text)
        for op in module.body.operations:
            for name in {"arg_attrs", "res_attrs"} & set(compat.attribute_names(op.attributes)):
                op.attributes[name] = ir.ArrayAttr.get(
                    list(map(_known_entries, op.attributes[name]))
                )
        for name in compat.attribute_names(module.operation.attributes):
            if not name.startswith(("sym_", "mhlo.", "sdy.")):
                del module.operation.attributes[name]
        return str(module.operation.get_asm(enable_debug_info=True))


def _known_entries(attributes: ir.Attribute) -> ir.Attribute:
    entries = ir.DictAttr(attributes)
    named = (entries[index] for index in range(len(entries)))
    return ir.DictAttr.get({e.name: e.attr for e in named if e.name.startswith(("mhlo.", "sdy."))})


def normalised(text: str, kind: str) -> tuple[str, str]:
    """The module as XLA prints it, or else the parser's complaint."""
    try:
        if kind == "mlir":
            return compat.module_text(
                compat.mlir_to_hlo(_without_foreign_attributes(text)), True
            ), ""
        return compat.module_text(compat.parse_hlo(text), True), ""
    except Exception as error:
        return "", str(error)


def as_stablehlo(text: str) -> str:
    from jax.extend.mlir import hlo_to_stablehlo

    with make_ir_context():
        proto = compat.parse_hlo(text).as_serialized_hlo_module_proto()
        return str(ir.Module.parse(hlo_to_stablehlo(proto)))
