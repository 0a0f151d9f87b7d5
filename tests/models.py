"""Models as people write them. Each function gives one with its example arguments."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax


def normal(seed, *shape, scale=1.0, dtype=jnp.float32):
    return (scale * np.random.default_rng([seed, *shape]).normal(size=shape)).astype(dtype)


def initial(module, seed, x):
    """As `init` would give them, with no backend to start."""
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), x))
    leaves, tree = jax.tree.flatten_with_path(shapes)

    def value(place, path, leaf):
        name = path[-1].key
        if name != "kernel":
            return np.full(leaf.shape, name == "scale", leaf.dtype)
        fan_in = leaf.size // leaf.shape[-1] if path[-2].key == "out" else leaf.shape[0]
        return normal(100 * seed + place, *leaf.shape, scale=fan_in**-0.5, dtype=leaf.dtype)

    return jax.tree.unflatten(tree, [value(place, *pair) for place, pair in enumerate(leaves)])


class Block(nn.Module):
    dtype: object = jnp.bfloat16

    @nn.compact
    def __call__(self, x):
        types = {"dtype": self.dtype, "param_dtype": self.dtype}
        mask = nn.make_causal_mask(x[..., 0])
        x += nn.MultiHeadDotProductAttention(4, **types)(nn.LayerNorm(**types)(x), mask=mask)
        hidden = nn.Dense(4 * x.shape[-1], **types)(nn.LayerNorm(**types)(x))
        return x + nn.Dense(x.shape[-1], **types)(nn.gelu(hidden))


def block(seed=0):
    x = normal(seed, 4, 16, 64, dtype=jnp.bfloat16)
    return Block().apply, initial(Block(), seed, x), x


def train_step(seed=0):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))

    def loss(params, tokens):
        @jax.checkpoint
        def layer(x, weights):
            normed = x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)
            return x + jax.nn.gelu(normed @ weights["up"]) @ weights["down"], None

        x, _ = lax.scan(layer, params["embedding"][tokens[:, :-1]], params["layers"])
        logits = x @ params["embedding"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def step(params, state, tokens):
        value, gradients = jax.value_and_grad(loss)(params, tokens)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    params = {
        "embedding": normal(seed, 64, 32, scale=0.3),
        "layers": {
            "up": normal(seed, 2, 32, 128, scale=0.18),
            "down": normal(seed, 2, 128, 32, scale=0.09),
        },
    }
    state = jax.tree.map(
        lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(optimizer.init, params)
    )
    return step, params, state, np.random.default_rng(seed).integers(64, size=(8, 9), dtype="i")


def decode_loop(seed=0):
    def decode(params, first, length):
        def step(position, carry):
            tokens, cache = carry
            x = params["embedding"][tokens[:, position]]
            cache = lax.dynamic_update_slice(cache, (x @ params["key"])[:, None], (0, position, 0))
            scores = jnp.einsum("bd,btd->bt", x @ params["query"], cache) / 32**0.5
            weights = jax.nn.softmax(jnp.where(jnp.arange(8) <= position, scores, -jnp.inf))
            logits = (x + jnp.einsum("bt,btd->bd", weights, cache)) @ params["embedding"].T
            return tokens.at[:, position + 1].set(logits.argmax(-1)), cache

        tokens = jnp.zeros((len(first), 8), int).at[:, 0].set(first)
        return lax.fori_loop(0, length, step, (tokens, jnp.zeros((len(first), 8, 32))))

    params = {
        "embedding": normal(seed, 48, 32),
        "key": normal(seed, 32, 32, scale=0.18),
        "query": normal(seed + 1000, 32, 32, scale=0.18),
    }
    return decode, params, np.random.default_rng(seed).integers(48, size=8, dtype="i"), 6


def experts(seed=0):
    def layer(params, x):
        gates, chosen = lax.top_k(jax.nn.softmax(x @ params["router"]), 2)
        assigned = jax.nn.one_hot(chosen, 4)
        hidden = jax.nn.relu(jnp.einsum("tke,td,edf->etf", assigned, x, params["up"]))
        outputs = jnp.einsum("etf,efd->etd", hidden, params["down"])
        return jnp.einsum("tk,tke,etd->td", gates, assigned, outputs)

    params = {
        "router": normal(seed, 32, 4, scale=0.5),
        "up": normal(seed, 4, 32, 64, scale=0.18),
        "down": normal(seed, 4, 64, 32, scale=0.12),
    }
    return layer, params, normal(seed, 64, 32)


MODELS = {each.__name__: each for each in (block, train_step, decode_loop, experts)}
