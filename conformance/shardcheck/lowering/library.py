"""The JAX expression for each library call, and for an array that is too long to exist."""

from collections.abc import Sequence

from shardcheck.lowering.literals import dtype_source
from shardcheck_oracles import ops
from shardcheck_oracles.library import FUNCTIONS
from shardcheck_oracles.ops.far import ROW
from shardcheck_oracles.tensor import TensorType

_KEY, _HIGHEST = "jax.random.wrap_key_data({0})", "precision='highest'"
_SOURCES = {
    "jnp.stack": "jnp.stack([{all}], {axis})",
    "jnp.concatenate": "jnp.concatenate([{all}], {axis})",
    "jnp.unstack": "jnp.unstack({0}, axis={axis}){only}",
    "jnp.array_split": "jnp.array_split({0}, {indices_or_sections}, {axis}){only}",
    "jnp.where": "jnp.where({2}, {0}, {1})",
    "jnp.unique": "jnp.unique({0}, size={size}, fill_value=0)",
    "jnp.searchsorted": "jnp.searchsorted(jnp.sort({0}), {1}, {side})",
    "jnp.einsum": f"jnp.einsum({{subscripts}}, {{all}}, {_HIGHEST}{{out}})",
    "x[a:b:c]": "{0}[{before}{slice}]",
    "x[i]": "{0}.at[{before}{1}].get({bare_out})",
    "x[i, j]": "{0}.at[{1}, {2}].get({bare_out})",
    "x.at[a:b:c].set": "{0}.at[{before}{slice}].set({1})",
    "x.at[i].set": "{0}.at[{before}{2}].set({1})",
    "x.at[i].add": "{0}.at[{before}{2}].add({1}{out})",
    "x.at[i].max": "{0}.at[{before}{2}].max({1})",
    "jax.nn.one_hot": "jax.nn.one_hot({0}, {num_classes}, dtype=jnp.float32, axis={axis})",
    "jnp.linalg.slogdet": "tuple(jnp.linalg.slogdet({0}))",
    "jnp.linalg.eigh": "jnp.linalg.eigh({0})[1] ** 2",
    "jnp.linalg.qr": "jnp.linalg.qr({0})[1] ** 2",
    "lax.associative_scan": "lax.associative_scan(lax.add, {0}, axis={axis})",
    "lax.linalg.lu": "lax.linalg.lu({0})[0]",
    "jax.random.split": f"jax.random.key_data(jax.random.split({_KEY}, {{shape}}))",
    "jax.random.fold_in": (
        f"jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))({_KEY}, {{1}}))"
    ),
    **{
        f"jax.random.{name}": f"jax.random.{name}({_KEY}, {{shape}}, jnp.float32{{out}})"
        for name in ("uniform", "normal")
    },
    "jax.random.exponential": f"jax.random.exponential({_KEY}, {{shape}}, jnp.float32)",
    "jax.random.bernoulli": f"jax.random.bernoulli({_KEY}, jnp.float32(0.5), {{shape}}{{out}})",
    "jax.random.randint": (
        f"jax.random.randint({_KEY}, {{shape}}, {{minval}}, {{maxval}}, jnp.int32{{out}})"
    ),
    "jax.random.permutation": "jax.random.permutation(jax.random.wrap_key_data({1}), {0}, {axis})",
    "vmap(jax.random.uniform)": (
        f"jax.vmap(lambda k: jax.random.uniform(k, {{shape}}, jnp.float32))({_KEY})"
    ),
    "moves of keys": f"jax.random.key_data(jnp.concatenate([{_KEY}] * 2).T.ravel())",
}
_PRODUCTS = (
    "jnp.matmul", "jnp.tensordot", "jnp.vdot", "jnp.convolve", "jnp.correlate", "lax.ragged_dot",
)  # fmt: skip
_TAKE_A_SHARDING = ("jnp.matmul", "jnp.tensordot", "jnp.repeat", "jnp.ravel", "jnp.broadcast_to")
_MULTIPLY_WITHIN = ("jax.nn.dot_product_attention",)


def _fields(op: ops.Library, args: Sequence[str], results: int, out: str) -> dict[str, str]:
    keywords = dict(op.keywords)
    axis, span = keywords.get("axis"), keywords.get("span")
    return {name: repr(value) for name, value in op.keywords} | {
        "all": ", ".join(args),
        "before": ":, " * axis if isinstance(axis, int) else "",
        "slice": ":".join(map(repr, span)) if isinstance(span, tuple) else "",
        "only": "[0]" * (results == 1),
        "out": out,
        "bare_out": out.removeprefix(", "),
    }


def library_source(
    op: ops.Library, args: Sequence[str], types: Sequence[TensorType], out: str
) -> str:
    name, results = op.function, op.infer(*types)
    if name in _SOURCES:
        source = _SOURCES[name].format(*args, **_fields(op, args, len(results), out))
    else:
        listed = [*args, *(f"{key}={value!r}" for key, value in op.keywords)]
        listed += [_HIGHEST] * (name in _PRODUCTS)
        source = f"{name}({', '.join(listed)}{out * (name in _TAKE_A_SHARDING)})"
    if name in _MULTIPLY_WITHIN or FUNCTIONS[name].kind == "factorizes":
        source = f"jax.default_matmul_precision('highest')(lambda: {source})()"
    # Sums and indices get 64 bits where another value of the program has them.
    widens = results[0].dtype == "s32" and FUNCTIONS[name].kind != "moves"
    return f"{source}.astype(jnp.int32)" if widens else source


def far_source(op: ops.FarSlice, zero: str, axes: Sequence[str]) -> str:
    def split(source: str) -> str:
        return f"lax.with_sharding_constraint({source}, P({tuple(axes)}))" if axes else source

    dtype = dtype_source(op.dtype)
    iota = f"lax.iota({dtype}, {op.length})"
    window = f"({op.start},), ({op.limit},), ({op.stride},)"
    match op.way:
        case "slice":
            whole = iota
        case "rows":
            rows = split(f"{iota}.reshape(-1, {ROW})")
            return f"lax.slice_in_dim({rows}, {op.start // ROW}, {op.limit // ROW}).ravel()"
        case "dynamic_slice":
            start = f"{zero} + {dtype}({op.start})"
            return f"lax.dynamic_slice({split(iota)}, ({start},), ({op.count},))"
        case "reverse":
            whole = f"lax.rev({dtype}({op.length - 1}) - {iota}, (0,))"
        case "pad":
            rest = f"lax.iota({dtype}, {op.length - op.start}) + {dtype}({op.start})"
            whole = f"lax.pad({rest}, {zero}, [({op.start}, 0, 0)])"
        case "concatenate":
            half = op.length // 2
            rest = f"lax.iota({dtype}, {op.length - half}) + {dtype}({half})"
            whole = f"lax.concatenate([lax.iota({dtype}, {half}), {rest}], 0)"
    return f"lax.slice({split(whole)}, {window})"
