"""The JAX expression for each library call."""

from collections.abc import Sequence

from shardcheck_oracles import ops
from shardcheck_oracles.library import FUNCTIONS, samplers
from shardcheck_oracles.tensor import TensorType

_KEY, _OTHER_KEY = "jax.random.wrap_key_data({0})", "jax.random.wrap_key_data({1})"
_HIGHEST = "precision='highest'"
_SOURCES = {
    "jnp.stack": "jnp.stack([{all}], {axis})",
    "jnp.concatenate": "jnp.concatenate([{all}], {axis})",
    "jnp.unstack": "jnp.unstack({0}, axis={axis}){only}",
    "jnp.array_split": "jnp.array_split({0}, {indices_or_sections}, {axis}){only}",
    "jnp.where": "jnp.where({2}, {0}, {1})",
    "jnp.unique": "jnp.unique({0}, size={size}, fill_value=0)",
    "jnp.searchsorted": "jnp.searchsorted(jnp.sort({0}), {1}, {side})",
    "jnp.einsum": f"jnp.einsum({{subscripts}}, {{all}}, {_HIGHEST}{{out}})",
    "x[a:b:c]": "{0}.at[{before}{slice}].get({bare_out})",
    "x[i]": "{0}.at[{before}{1}].get({bare_out})",
    "x[i, j]": "{0}.at[{1}, {2}].get({bare_out})",
    "x.at[a:b:c].set": "{0}.at[{before}{slice}].set({1}{out})",
    "x.at[i].set": "{0}.at[{before}{2}].set({1}{out})",
    "x.at[i].add": "{0}.at[{before}{2}].add({1}{out})",
    "x.at[i].max": "{0}.at[{before}{2}].max({1}{out})",
    "jax.nn.one_hot": "jax.nn.one_hot({0}, {num_classes}, dtype=jnp.float32, axis={axis}{out})",
    "jnp.linalg.slogdet": "tuple(jnp.linalg.slogdet({0}))",
    "jnp.linalg.eigh": "jnp.linalg.eigh({0})[1] ** 2",
    "jnp.linalg.qr": "jnp.linalg.qr({0})[1] ** 2",
    "lax.associative_scan": "lax.associative_scan(lax.add, {0}, axis={axis})",
    "lax.linalg.lu": "lax.linalg.lu({0})[0]",
    **{f"jnp.{name}": f"jnp.{name}([{{all}}])" for name in ("hstack", "vstack", "dstack")},
    "jnp.reshape": "jnp.reshape({0}, {0}.shape[::-1], order='F'{out})",
    "jnp.insert": "jnp.insert({0}, slice({obj}, {obj} + 1), {1}, {axis})",
    "jnp.select": "jnp.select([{2}, ~{2}], [{0}, {1}])",
    "jnp.zeros_like": "jnp.zeros_like({0}).at[...].add({0})",
    "jnp.put_along_axis": "jnp.put_along_axis({0}, {2}, {1}, {axis}, inplace=False)",
    "jax.image.resize": "jax.image.resize({0}, {result_shape}, 'nearest')",
    "jax.scipy.linalg.block_diag": "jax.scipy.linalg.block_diag({0}, {0})",
    "jnp.apply_along_axis": "jnp.apply_along_axis(jnp.flip, {axis}, {0})",
    "jnp.vectorize": "jnp.vectorize(jnp.flip, signature='(n)->(n)')({0})",
    "lax.map": "lax.map(jnp.flip, {0}, batch_size={batch_size} or None)",
    "lax.fori_loop": "lax.fori_loop(0, 2, lambda _, y: jnp.roll(y, 1), {0})",
    "jax.debug.callback": "(jax.debug.callback(np.flip, {0}), {0})[1]",
    "x[None, ..., i]": "{0}[None, ..., {i}]",
    "jnp.histogram": "jnp.histogram({0}, 4, (-8, 8){out})[0]",
    "jnp.lexsort": "jnp.lexsort(({0}, {1}))",
    "jnp.packbits": "jnp.packbits({0} > 0, {axis})",
    "jnp.quantile": "jnp.quantile({0}, 0.3, {axis}, keepdims={keepdims}{out})",
    "jnp.prod": "jnp.prod(jnp.tanh({0}), {axis})",
    "jnp.cumprod": "jnp.cumprod(jnp.tanh({0}), {axis})",
    "jnp.fft.rfft": "jnp.fft.rfft({0}, axis={axis}).real",
    "jnp.fft.ifft": "jnp.fft.ifft({0}, axis={axis}).imag",
    "masked softmax": "jax.nn.softmax({0}, {axis}, where={1})",
    "jnp.linalg.svd": "jnp.linalg.svd({0}, full_matrices=False)[2] ** 2",
    "jnp.linalg.matrix_power": "jnp.linalg.matrix_power({0}, -2)",
    "jnp.linalg.lstsq": "jnp.linalg.lstsq({0}, {1})[0]",
    "jax.scipy.linalg.cho_solve": (
        "jax.scipy.linalg.cho_solve((jnp.linalg.cholesky({0}), True), {1})"
    ),
    "jax.scipy.linalg.lu_solve": "jax.scipy.linalg.lu_solve(jax.scipy.linalg.lu_factor({0}), {1})",
    "jax.scipy.linalg.lu": "jax.scipy.linalg.lu({0})[2]",
    "jax.scipy.linalg.expm": "jax.scipy.linalg.expm({0} / 64)",
    "jnp.clip": "jnp.clip({0}, -1, 2)",
    "jnp.log2": "jnp.log2(1 + {0} ** 2)",
    "jnp.arccos": "jnp.arccos(lax.logistic({0}) / 2)",
    "jnp.arctanh": "jnp.arctanh(lax.logistic({0}) / 2)",
    "jnp.tan": "jnp.tan(lax.logistic({0}))",
    "1 - 2 * x": "1 - 2 * {0}",
    "lax.betainc": "lax.betainc(jnp.float32(2), jnp.float32(3), lax.logistic({0}))",
    "lax.igamma": "lax.igamma(jnp.float32(2), 1 + {0} ** 2)",
    "jax.scipy.special.entr": "jax.scipy.special.entr(1 + lax.logistic({0}))",
    "jax.scipy.special.logit": "jax.scipy.special.logit((1 + lax.logistic({0})) / 3)",
    "lax.erf_inv": "lax.erf_inv(lax.erf(lax.logistic({0})))",
    "jnp.i0": "jnp.i0(1 + jnp.tanh({0}) ** 2)",
    "x ** 3": "{0} ** 3",
    "jnp.polyval": "jnp.polyval(np.float32([1, -2, 3]), {0})",
    "jnp.interp": "jnp.interp({0}, np.float32([-1.5, 0.5, 2.5]), np.float32([1, -1, 2]))",
    "lax.lgamma": "lax.lgamma(1 + {0} ** 2)",
    "jnp.hypot": "jnp.hypot({0}, 1 + {1} ** 2)",
    "jnp.power": "jnp.power(1 + {0} ** 2, jnp.tanh({1}))",
    "jax.scipy.special.xlogy": "jax.scipy.special.xlogy({0}, 1 + {1} ** 2)",
    "jax.scipy.special.betaln": "jax.scipy.special.betaln(1 + {0} ** 2, 1 + {1} ** 2)",
    "x // 2": "{0} // 2",
    "x % 3": "{0} % 3",
    "jnp.isclose": "jnp.isclose({0}, 1)",
    "jnp.heaviside": "jnp.heaviside({0}, jnp.float32(0.5))",
    "jnp.gcd": "jnp.gcd({0}.astype(jnp.int32), 6)",
    "jnp.digitize": "jnp.digitize({0}, np.float32([-1, 0, 2]))",
    "jax.random.split": f"jax.random.key_data(jax.random.split({_KEY}, {{shape}}))",
    "jax.random.fold_in": (
        f"jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))({_KEY}, {{1}}))"
    ),
    "jax.random.randint": (
        f"jax.random.randint({_KEY}, {{shape}}, {{minval}}, {{maxval}}, jnp.int32{{out}})"
    ),
    "jax.random.permutation": f"jax.random.permutation({_OTHER_KEY}, {{0}}, {{axis}}{{out}})",
    "keys[i]": f"jax.random.key_data({_KEY}[{{1}}])",
    "keys.at[0].set": f"jax.random.key_data({_KEY}.at[0].set({_KEY}[-1]))",
    "where of keys": f"jax.random.key_data(jnp.where({{2}}, {_KEY}, {_OTHER_KEY}))",
    "broadcast of keys": f"jax.random.key_data(lax.broadcast({_KEY}, (2,)))",
    "cond of keys": f"jax.random.key_data(lax.cond(True, lambda k: k[::-1], lambda k: k, {_KEY}))",
    "scan of keys": (
        "jax.random.key_data(lax.fori_loop("
        f"0, 2, lambda i, k: jax.vmap(jax.random.fold_in, (0, None))(k, i), {_KEY}))"
    ),
    "moves of keys": f"jax.random.key_data(jnp.concatenate([{_KEY}] * 2).T.ravel())",
}
_SAMPLERS = {
    "uniform": "jax.random.uniform({key}, {shape}, jnp.float32{out})",
    "normal": "jax.random.normal({key}, {shape}, jnp.float32{out})",
    "exponential": "jax.random.exponential({key}, {shape}, jnp.float32{out})",
    "gumbel": "jax.random.gumbel({key}, {shape}, jnp.float32{out})",
    "laplace": "jax.random.laplace({key}, {shape}, jnp.float32{out})",
    "bernoulli": "jax.random.bernoulli({key}, jnp.float32(0.5), {shape}{out})",
    "gamma": "jax.random.gamma({key}, 2.0, {shape}{out}) > 0",
    "beta": "abs(jax.random.beta({key}, 2.0, 3.0, {shape}{out}) - 0.5) <= 0.5",
    "dirichlet": "abs(jax.random.dirichlet({key}, np.ones(2), {shape}).sum(-1) - 1) < 0.01",
    "poisson": "jax.random.poisson({key}, 3.0, {shape}{out}) >= 0",
    "binomial": "abs(jax.random.binomial({key}, 4, 0.5, {shape}) - 2) <= 2",
    "truncated_normal": "abs(jax.random.truncated_normal({key}, -1, 1, {shape}{out})) <= 1",
    "multivariate_normal": (
        "abs(jax.random.multivariate_normal({key}, np.zeros(2), np.eye(2), {shape})).max(-1) < 9"
    ),
    "categorical": "jax.random.categorical({key}, np.log([1e-40, 1, 1]), shape={shape}{out}) > 0",
    "choice": "jax.random.choice({key}, 3, {shape}, p=np.float32([0.5, 0, 0.5])) != 1",
    "rbg": "jax.random.uniform(as_rbg({key}), {shape}) < 1",
}
_PRODUCTS = (
    "jnp.dot", "jnp.inner", "jnp.vecdot",
    "jnp.matmul", "jnp.tensordot", "jnp.vdot", "jnp.convolve", "jnp.correlate", "lax.ragged_dot",
)  # fmt: skip
_TAKE_A_SHARDING = (
    "jnp.matmul", "jnp.dot", "jnp.tensordot", "lax.ragged_dot", "jnp.repeat", "jnp.ravel",
    "jnp.broadcast_to", "jnp.take", "jnp.take_along_axis", "jnp.bincount", "jnp.sum", "jnp.max",
    "jax.ops.segment_sum",
)  # fmt: skip
_MULTIPLY_WITHIN = ("jax.nn.dot_product_attention",)


def _fields(
    op: ops.Library, args: Sequence[str], results: Sequence[TensorType], out: str
) -> dict[str, str]:
    keywords = dict(op.keywords)
    axis, span = keywords.get("axis"), keywords.get("span")
    return {name: repr(value) for name, value in op.keywords} | {
        "all": ", ".join(args),
        "before": ":, " * axis if isinstance(axis, int) else "",
        "slice": ":".join(map(repr, span)) if isinstance(span, tuple) else "",
        "only": "[0]" if len(results) == 1 else "",
        "result_shape": repr(results[0].shape),
        "out": out,
        "bare_out": out.removeprefix(", "),
    }


def _sampler_source(op: ops.Library, words: str, type_: TensorType, out: str) -> str:
    template = _SAMPLERS[op.function.rpartition(".")[2].removesuffix(")")]
    keys, shape = _KEY.format(words), dict(op.keywords)["shape"]
    if type_.rank == 1:
        return template.format(key=keys, shape=shape, out=out)
    return f"jax.vmap(lambda k: {template.format(key='k', shape=shape, out='')})({keys})"


def library_source(
    op: ops.Library, args: Sequence[str], types: Sequence[TensorType], out: str
) -> str:
    name, results = op.function, op.infer(*types)
    if FUNCTIONS[name] in samplers.DISTRIBUTIONS.values():
        return _sampler_source(op, args[0], types[0], out)
    if name in _SOURCES:
        source = _SOURCES[name].format(*args, **_fields(op, args, results, out))
    else:
        listed = [*args, *(f"{key}={value!r}" for key, value in op.keywords)]
        listed += [_HIGHEST] * (name in _PRODUCTS)
        source = f"{name}({', '.join(listed)}{out * (name in _TAKE_A_SHARDING)})"
    if name in _MULTIPLY_WITHIN or FUNCTIONS[name].kind == "factorizes":
        source = f"jax.default_matmul_precision('highest')(lambda: {source})()"
    # Sums and indices get 64 bits where another value of the program has them.
    widens = results[0].dtype == "s32" and FUNCTIONS[name].kind != "moves"
    return f"({source}).astype(jnp.int32)" if widens else source
