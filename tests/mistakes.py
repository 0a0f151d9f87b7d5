"""Hand-sharded functions. Each gives the right version, or with `wrong`, an everyday mistake."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P


class Mistake(NamedTuple):
    make: object
    reference: object
    args: tuple
    says: str
    """A pattern for the message."""
    options: dict


MISTAKES = {}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f")


def mistake(reference, *args, says, axes=("x",), **options):
    def register(make):
        MISTAKES[make.__name__] = Mistake(make, reference, args, says, {"axes": axes, **options})
        return make

    return register


def unchecked(in_specs, out_specs):
    return partial(jax.shard_map, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def ring(shift):
    size = lax.axis_size("x")
    return [(i, (i + shift) % size) for i in range(size)]


def mlp(x, up, down):
    return jax.nn.gelu(x @ up) @ down


def loss(w, x):
    return jnp.mean(jnp.tanh(x @ w) ** 2)


X, W, UP, DOWN = normal(12, 12), normal(12, 6), normal(12, 24), normal(24, 12)
COLUMNS_ROWS = (P(None, "x"), P("x"))


@mistake(jnp.matmul, X, W, says=r"x=2(.|\n)*psum over `x` after the dot_general at .*mistakes.py")
def missing_psum(wrong):
    return unchecked(COLUMNS_ROWS, P())(lambda x, w: x @ w if wrong else lax.psum(x @ w, "x"))


@mistake(jnp.matmul, X, W, says="2 times the reference, the size of axis `x`")
def psum_twice(wrong):
    def body(x, w):
        y = lax.psum(x @ w, "x")
        return lax.psum(y, "x") if wrong else y

    return unchecked(COLUMNS_ROWS, P())(body)


@mistake(loss, W, X, says="mean in place of the sum")
def sum_for_mean(wrong):
    total = lax.psum if wrong else lax.pmean
    return jax.shard_map(lambda w, x: total(loss(w, x), "x"), in_specs=(P(), P("x")), out_specs=P())


@mistake(mlp, X, UP, DOWN, says="over `model`", axes=("data", "model"))
def wrong_axis(wrong):
    specs = (P("data"), P(None, "model"), P("model"))
    return unchecked(specs, P("data"))(lambda *a: lax.psum(mlp(*a), "data" if wrong else "model"))


@mistake(lambda x, w, b: x @ w + b, X, W, normal(6), says="x=2")
def bias_on_every_device(wrong):
    def body(x, w, b):
        return lax.psum(x @ w + b, "x") if wrong else lax.psum(x @ w, "x") + b

    return unchecked((*COLUMNS_ROWS, P()), P())(body)


@mistake(lambda x, w: jax.nn.relu(x @ w), X, W, says="x=2")
def activation_before_psum(wrong):
    def body(x, w):
        return lax.psum(jax.nn.relu(x @ w), "x") if wrong else jax.nn.relu(lax.psum(x @ w, "x"))

    return unchecked(COLUMNS_ROWS, P())(body)


@mistake(jnp.matmul, X, UP, says=r"x=3(.|\n)*other way in the ppermute")
def ring_backwards(wrong):
    @unchecked((P("x"), P(None, "x")), P(None, "x"))
    def collective_matmul(x, w):
        size, rows = lax.axis_size("x"), len(x)

        def step(trip, carry):
            out, part = carry
            start = (lax.axis_index("x") + trip) % size * rows
            out = lax.dynamic_update_slice(out, part @ w, (start, 0))
            return out, lax.ppermute(part, "x", ring(1 if wrong else -1))

        return lax.fori_loop(0, size, step, (jnp.zeros((size * rows, w.shape[1])), x))[0]

    return collective_matmul


@mistake(lambda x: x.sum(0), X, says=r"x=3")
def ring_of_one_step(wrong):
    @unchecked(P("x"), P())
    def all_reduce(x):
        total = part = x.sum(0)
        for _ in range(min(lax.axis_size("x") - 1, 1 if wrong else 99)):
            part = lax.ppermute(part, "x", ring(1))
            total += part
        return total

    return all_reduce


@mistake(lambda x: 2 * x, X, says="shards along dimension 0 are rotated by 1")
def own_shard_off_by_one(wrong):
    @unchecked(P(), P("x"))
    def body(x):
        size = lax.axis_size("x")
        return 2 * x.reshape(size, -1, 12)[(lax.axis_index("x") - wrong) % size]

    return body


@mistake(lambda x: x.sum(0), X, says=r"x=5")
def remainder_dropped(wrong):
    def function(x):
        size = jax.sharding.get_abstract_mesh().shape["x"]
        x = x[: len(x) // size * size] if wrong else jnp.pad(x, ((0, -len(x) % size), (0, 0)))
        return unchecked(P("x"), P())(lambda x: lax.psum(x.sum(0), "x"))(x)

    return function


@mistake(lambda x: x.mean(0), X, says=r"x=5(.|\n)*0.8 times the reference")
def padding_in_the_mean(wrong):
    def function(x):
        size = jax.sharding.get_abstract_mesh().shape["x"]
        padded = jnp.pad(x, ((0, -len(x) % size), (0, 0)))
        total = unchecked(P("x"), P())(lambda x: lax.psum(x.sum(0), "x"))(padded)
        return total / len(padded if wrong else x)

    return function


@mistake(lambda x: x.max(0), abs(normal(3, 64)), says="values of both signs")
def zeros_pad_a_maximum(wrong):
    def function(x):
        size = jax.sharding.get_abstract_mesh().shape["x"]
        x = jnp.pad(x, ((0, -len(x) % size), (0, 0)), constant_values=0 if wrong else -np.inf)
        return unchecked(P("x"), P())(lambda x: lax.pmax(x.max(0), "x"))(x)

    return function


@mistake(jax.nn.softmax, X, says="pmax over `x`")
def softmax_with_local_maximum(wrong):
    @unchecked(P(None, "x"), P(None, "x"))
    def body(x):
        top = x.max(-1, keepdims=True)
        powers = jnp.exp(x - (top if wrong else lax.pmax(top, "x")))
        return powers / lax.psum(powers.sum(-1, keepdims=True), "x")

    return body


@mistake(lambda x: x.var(0), X, says="x=2")
def variance_about_local_means(wrong):
    @unchecked(P("x"), P())
    def body(x):
        mean = x.mean(0) if wrong else lax.pmean(x.mean(0), "x")
        return lax.pmean(((x - mean) ** 2).mean(0), "x")

    return body


MASK = np.array([1, 1, 1, 0, 1, 1, 0, 0, 0, 1, 1, 0], "f")


@mistake(lambda x, m: (x * m).sum() / m.sum(), normal(12), MASK, says="x=2")
def mean_of_masked_means(wrong):
    @unchecked(P("x"), P())
    def body(x, mask):
        if wrong:
            return lax.pmean((x * mask).sum() / mask.sum(), "x")
        return lax.psum((x * mask).sum(), "x") / lax.psum(mask.sum(), "x")

    return body


@mistake(lambda g: g / jnp.linalg.norm(g), X, says="x=2")
def clipping_by_local_norms(wrong):
    @unchecked(P("x"), P("x"))
    def body(g):
        squares = (g**2).sum()
        return g / (lax.psum(squares**0.5, "x") if wrong else lax.psum(squares, "x") ** 0.5)

    return body


@mistake(lambda table, ids: table[ids], DOWN, np.array([0, 5, 23, 11, 12, 17]), says="x=2")
def embedding_without_offset(wrong):
    @unchecked((P("x"), P()), P())
    def body(table, ids):
        local = ids - lax.axis_index("x") * len(table)
        is_own = (local >= 0) & (local < len(table))
        return lax.psum(table[ids if wrong else local] * is_own[:, None], "x")

    return body


@mistake(lambda x: x.argmax(-1), X, says="x=2")
def argmax_without_offset(wrong):
    @unchecked(P(None, "x"), P())
    def body(x):
        places = x.argmax(-1) + (0 if wrong else lax.axis_index("x") * x.shape[1])
        best = lax.all_gather(x.max(-1), "x").argmax(0)
        return jnp.take_along_axis(lax.all_gather(places, "x"), best[None], 0)[0]

    return body


@mistake(lambda x: x + jnp.pad(x, (1, 0))[:-1], normal(12), says="1 of 12 elements")
def halo_wraps_around(wrong):
    @unchecked(P("x"), P("x"))
    def body(x):
        halo = lax.ppermute(x[-1:], "x", ring(1) if wrong else ring(1)[:-1])
        return x + jnp.concatenate([halo, x[:-1]])

    return body


@mistake(jnp.cumsum, normal(12), says="x=3")
def prefix_from_one_neighbour(wrong):
    @unchecked(P("x"), P("x"))
    def body(x):
        before = jnp.arange(lax.axis_size("x")) < lax.axis_index("x")
        carried = lax.all_gather(x.sum(), "x") @ before
        return x.cumsum() + (lax.ppermute(x.sum(), "x", ring(1)[:-1]) if wrong else carried)

    return body


def attention(q, k, v, offset=0):
    allowed = jnp.arange(len(q))[:, None] + offset >= jnp.arange(len(k))
    return jax.nn.softmax(jnp.where(allowed, q @ k.T, -jnp.inf)) @ v


@mistake(attention, X, X / 3, W, says=r"on devices \(x=1\)")
def causal_mask_by_local_rows(wrong):
    @unchecked(P("x"), P("x"))
    def body(q, k, v):
        k, v = lax.all_gather((k, v), "x", tiled=True)
        return attention(q, k, v, 0 if wrong else lax.axis_index("x") * len(q))

    return body


@mistake(lambda x: x, X, says="in another order")
def all_to_all_untiled(wrong):
    @unchecked(P("x"), P(None, "x"))
    def body(x):
        parts = x.reshape(len(x), lax.axis_size("x"), -1)
        return lax.all_to_all(parts, "x", 1, 1 if wrong else 0).reshape(12, -1)

    return body


@mistake(lambda x: x + 1, X, says="a=2 b=2", axes=("a", "b"))
def axes_in_the_other_order(wrong):
    gathered = ("b", "a") if wrong else ("a", "b")
    return unchecked(P(("a", "b")), P())(lambda x: lax.all_gather(x, gathered, tiled=True) + 1)


@mistake(lambda x: x.sum(0), X, says="replicas disagree")
def only_the_first_device_is_right(wrong):
    @unchecked(P("x"), P())
    def body(x):
        total = lax.psum(x.sum(0), "x")
        return jnp.where(wrong & (lax.axis_index("x") > 0), 0, total)

    return body


@mistake(jax.grad(loss), W, X, says="2 times the reference, the size of axis `x`")
def gradient_off_by_the_axis_size(wrong):
    total = lax.psum if wrong else lax.pmean
    return unchecked((P(), P("x")), P())(lambda w, x: total(jax.grad(loss)(w, x), "x"))


@mistake(mlp, X, UP, DOWN, says=r"the gradient by args\[0\]", gradients=True)
def gather_whose_gradient_forgets_to_sum(wrong):
    @jax.custom_vjp
    def gathered(x):
        return lax.all_gather(x, "x", tiled=True)

    def backward(_, g):
        if wrong:
            return (g.reshape(lax.axis_size("x"), -1, 12)[lax.axis_index("x")],)
        return (lax.psum_scatter(g, "x", tiled=True),)

    gathered.defvjp(lambda x: (gathered(x), None), backward)

    @unchecked((P("x"), P(None, "x"), P("x")), P("x"))
    def body(x, up, down):
        return lax.psum_scatter(mlp(gathered(x), up, down), "x", tiled=True)

    return body


@mistake(
    mlp,
    *(x.astype(jnp.bfloat16) for x in (X, UP / 4, DOWN / 4)),
    says="divided by 2, the size of axis `model`",
    axes=("model",),
)
def mean_for_sum_in_bfloat16(wrong):
    total = lax.pmean if wrong else lax.psum
    specs = (P(), P(None, "model"), P("model"))
    return unchecked(specs, P())(lambda *a: total(mlp(*a), "model"))
