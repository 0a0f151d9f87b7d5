"""The blocks that models are made of, under the shardings that models use."""

from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from shardcheck_generators.builder import Builder, Node
from shardcheck_generators.steps import indexing
from shardcheck_generators.steps.linalg import contracted
from shardcheck_oracles import ops
from shardcheck_oracles.bounds import Combiner
from shardcheck_oracles.mesh import Axes, Sharding
from shardcheck_oracles.tensor import DType, Ints, TensorType

_SPLITS: dict[str, str] = {"batch": "data", "hidden": "model", "vocabulary": "model"}


class Plan:
    """Named dimensions with sizes, and the mesh axes that split each: data, FSDP or tensor."""

    def __init__(self, b: Builder, dtype: DType, *, widest: int = 3) -> None:
        choose, self.dtype = b.choose, dtype
        axes = choose.shuffled(b.free_axes)
        cut = choose.integer(0, len(axes)) if choose.chance(0.3) else (len(axes) + 1) // 2
        self.data: Axes = axes[:cut]
        self.model: Axes = axes[cut:]
        self.fsdp, self.sequence_parallel = choose.chance(0.4), choose.chance(0.5)
        counts = {name: b.mesh.extent(self._axes(name, weight=True)) for name in _DIMS}
        self.sizes = {
            name: count * choose.integer(1 if count > 1 else 2, widest)
            for name, count in counts.items()
        }

    def _axes(self, name: str, *, weight: bool) -> Axes:
        if name == "sequence":
            return self.model * self.sequence_parallel
        if name == "features":
            return self.data * (self.fsdp and weight)
        return self.data if _SPLITS[name] == "data" else self.model

    def sharding(self, *names: str, weight: bool = False) -> Sharding:
        dims: list[Axes] = []
        for name in reversed(names):
            taken = {axis for axes in dims for axis in axes}
            dims.insert(0, tuple(a for a in self._axes(name, weight=weight) if a not in taken))
        return Sharding(tuple(dims))

    def shape(self, *names: str) -> Ints:
        return tuple(self.sizes[name] for name in names)

    def given(self, b: Builder, *names: str, weight: bool = False) -> Node:
        type_ = TensorType(self.dtype, self.shape(*names))
        return b.fresh(type_, sharding=self.sharding(*names, weight=weight))

    def pinned(self, b: Builder, *names: str) -> Sharding | bool:
        """Models pin some activations, and leave the rest to the compiler."""
        return self.sharding(*names) if b.explicit or b.choose.chance(0.5) else False


_DIMS = ("batch", "sequence", "features", "hidden", "vocabulary")
_TOKENS = ("batch", "sequence", "features")


def gathered_weight(b: Builder, plan: Plan, weight: Node, *names: str) -> Node:
    """Undoes FSDP before use. On explicit axes, `reduced` delays the sum of the gradient."""
    sharding = plan.sharding(*names)
    explicit = set(b.free_axes) == set(b.mesh.named("explicit"))
    if explicit and b.choose.chance(0.7):
        return b.reshard(weight, structs.replace(sharding, reduced=b.mesh.ordered(plan.data)))
    return b.reshard(weight, sharding) if b.choose.chance(0.4) else weight


def _spread(b: Builder, kind: Combiner, x: Node) -> Node:
    """A reduction over the last dimension, broadcast back."""
    last = x.rank - 1
    result = b.summed(b.add(ops.Reduce((kind,), (last,)), x, sharding=False), x.shape[-1])
    return b.add(ops.BroadcastInDim(x.shape, tuple(range(last))), result, sharding=False)


def _softmax(b: Builder, x: Node) -> Node:
    x = b.add(ops.Binary("multiply"), x, b.constant(x.type.dtype, 1 / 64, x.shape), sharding=False)
    x = b.add(ops.Binary("subtract"), x, _spread(b, "maximum", x), sharding=False)
    x = b.rounded(b.add(ops.Unary("exponential"), x, sharding=False))
    return b.add(ops.Binary("divide"), x, _spread(b, "add", x), sharding=False)


def _project(b: Builder, plan: Plan, x: Node, weight: Node, source: str, target: str) -> Node:
    weight = gathered_weight(b, plan, weight, source, target)
    pinned = plan.pinned(b, "batch", "sequence", target)
    return contracted(b, x, weight, ((2,), (0,)), sharding=pinned)


def _dense(b: Builder, plan: Plan, x: Node, source: str, target: str) -> Node:
    return _project(b, plan, x, plan.given(b, source, target, weight=True), source, target)


def mlp(b: Builder, plan: Plan, weight: Node) -> Node:
    hidden = _project(b, plan, plan.given(b, *_TOKENS), weight, "features", "hidden")
    if not b.linear:
        zero = b.constant(plan.dtype, 0, hidden.shape)
        hidden = b.add(ops.Binary("maximum"), hidden, zero, sharding=False)
    return _dense(b, plan, hidden, "hidden", "features")


def embedding(b: Builder, plan: Plan, table: Node) -> Node:
    table = gathered_weight(b, plan, table, "vocabulary", "features")
    batch, words = plan.shape("batch", "sequence"), plan.sizes["vocabulary"]
    sharding = Sharding((*plan.sharding("batch", "sequence").dims, ()))
    tokens = b.ranged(TensorType("s32", (*batch, 1)), 0, words - 1, sharding)
    access = indexing.rows(table, 0, batch)
    op = ops.Gather(*access.numbers, "fill" if b.choose.chance(0.5) else "clip", access.window)
    return b.add(op, table, tokens, sharding=plan.pinned(b, *_TOKENS))


def attention(b: Builder, plan: Plan, weight: Node) -> Node:
    """One head for each hidden unit's shard, with a causal mask."""
    b.draft.bound = min(b.draft.bound, 3)
    x = plan.given(b, *_TOKENS)
    queries = _project(b, plan, x, weight, "features", "hidden")
    keys, values = (_dense(b, plan, x, "features", "hidden") for _ in "kv")
    heads = b.mesh.extent(plan.model)
    split = ops.Reshape((*queries.shape[:2], heads, queries.shape[2] // heads))
    queries, keys, values = (b.add(split, each, sharding=False) for each in (queries, keys, values))
    scores = contracted(b, queries, keys, ((3,), (3,)), ((0, 2), (0, 2)), sharding=False)
    rows, columns = (b.add(ops.Iota(scores.type.typed("s32"), d), sharding=False) for d in (2, 3))
    visible = b.add(ops.Compare("ge"), rows, columns, sharding=False)
    hidden = b.constant(plan.dtype, -float("inf"), scores.shape)
    scores = b.add(ops.Select(), visible, scores, replace(hidden, scale=1), sharding=False)
    return contracted(b, _softmax(b, scores), values, ((3,), (1,)), ((0, 1), (0, 2)))


def layer_norm(b: Builder, plan: Plan, weight: Node) -> Node:
    b.draft.bound = min(b.draft.bound, 4)
    x = _project(b, plan, plan.given(b, *_TOKENS), weight, "features", "hidden")
    count = b.constant(plan.dtype, x.shape[-1], x.shape)

    def mean(of: Node) -> Node:
        return b.rounded(b.add(ops.Binary("divide"), _spread(b, "add", of), count, sharding=False))

    centred = b.add(ops.Binary("subtract"), x, mean(x), sharding=False)
    variance = mean(b.add(ops.Binary("multiply"), centred, centred, sharding=False))
    variance = b.plus(variance, b.constant(plan.dtype, 1, x.shape), sharding=False)
    return b.add(ops.Binary("multiply"), centred, b.add(ops.Unary("rsqrt"), variance))


def expert_routing(b: Builder, plan: Plan, router: Node) -> Node:
    """Sends each token to its best experts, of which there is one for each hidden unit."""
    x = plan.given(b, *_TOKENS)
    logits = _project(b, plan, x, router, "features", "hidden")
    _, chosen = b.add_many(ops.TopK(b.choose.integer(1, 2)), logits, sharding=False)
    slots = TensorType("s32", (*chosen.shape, plan.sizes["hidden"]))
    chosen = b.add(ops.BroadcastInDim(slots.shape, (0, 1, 2)), chosen, sharding=False)
    hot = b.add(
        ops.Compare("eq"), chosen, b.add(ops.Iota(slots, 3), sharding=False), sharding=False
    )
    gates = b.add(ops.Reduce(("add",), (2,)), b.add(ops.Convert(plan.dtype), hot), sharding=False)
    gates = replace(gates, scale=1, degree=0)
    sent = contracted(
        b, gates, x, ((), ()), ((0, 1), (0, 1)), plan.pinned(b, *_TOKENS[:2], "hidden", "features")
    )
    experts = plan.given(b, "hidden", "features", "features", weight=True)
    return contracted(b, sent, experts, ((2, 3), (0, 1)), sharding=plan.pinned(b, *_TOKENS))


Block = Callable[[Builder, Plan, Node], Node]
LINEAR_BLOCKS: tuple[Block, ...] = (mlp, embedding)
BLOCKS: tuple[Block, ...] = (*LINEAR_BLOCKS, attention, layer_norm, expert_routing)


def first_weight(b: Builder, plan: Plan, block: Block) -> Node:
    names = ("vocabulary", "features") if block is embedding else ("features", "hidden")
    return plan.given(b, *names, weight=True)
