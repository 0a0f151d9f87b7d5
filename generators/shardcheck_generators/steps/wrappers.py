"""JAX's transforms. Each takes a way to grow a body, and gives one, so they compose."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from shardcheck_generators.builder import Builder, Node
from shardcheck_generators.steps import regions
from shardcheck_oracles import ops
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.ops.regions import Style, Wrapper

Body = Callable[[Builder, Node], Node]
_MOST_DIFFERENTIATED = 24


def _everywhere(b: Builder, node: Node) -> Node:
    return replace(node, varying=frozenset(b.mesh.named("manual")))


def _real(b: Builder, node: Node) -> Node:
    return b.add(ops.Unary("real"), node) if node.type.traits.kind == "complex" else node


def _inside(b: Builder) -> Builder:
    """Transforms leave the depth to the loops and maps within them."""
    body = Builder(b.draft, b)
    body.depth = b.depth
    return body


def _any_parameter(body: Builder) -> int:
    """An op has a rule for each operand, and recipes give the newest value as the first."""
    fitting = [
        place
        for place, param in enumerate(body.params)
        if param.type.dtype == "f32" and 0 < param.type.size <= _MOST_DIFFERENTIATED
    ]
    return body.choose.pick([place for place in fitting if place] or [0])


def _style(b: Builder, *, linear: bool, reverse: bool) -> Style:
    styles: list[Style] = ["direct", "direct", "linearized"]
    if reverse:
        styles += ["loss", "loss"]
    # A Jacobian's sums are not bounded to be exact, and it knows nothing of other devices' seeds.
    if not linear and not b.mesh.named("manual"):
        styles.append("jacobian")
    return b.choose.pick(styles)


def derivative_of(
    b: Builder, x: Node, inner: Body, *, reverse: bool, squared: bool = False, linear: bool = True
) -> Node:
    b.draft.specials = False
    b.draft.fractions |= not linear
    body = Builder(b.draft, b)
    body.linear, body.nonlinear, body.depth = linear, not linear, 0
    body.forward_mode |= not reverse
    # Differences step to twice the input's size and beyond.
    param = body.summed(body.param(_everywhere(b, x)), 8)
    result = _real(body, inner(body, replace(param, sharding=x.sharding)))
    if squared:
        result = body.multiplied(body.add(ops.Binary("multiply"), result, result), result, result)
    wrt = 0 if linear or b.choose.chance(0.6) else _any_parameter(body)
    point = [x, *body.captured][wrt]
    typed = point.sharding and point.sharding.reduced
    seed = b.ranged(result.type if reverse else point.type, -3, 3)
    style = _style(b, linear=linear, reverse=reverse)
    op = (ops.Grad if reverse else ops.Jvp)(wrt, squared, not linear, style)
    like = _everywhere(b, b.summed(result, 4 * result.type.size if reverse else 1))
    (node,) = b.add_many(
        op, seed, x, *body.captured, regions=(body.program([result]),),
        like=[like if linear else b.rounded(like)], sharding=not typed,
    )  # fmt: skip
    return node


def grad(inner: Body, b: Builder, x: Node) -> Node:
    return derivative_of(b, x, inner, reverse=True, linear=False)


def jvp(inner: Body, b: Builder, x: Node) -> Node:
    return derivative_of(b, x, inner, reverse=False, linear=False)


def _with_a_spare(body: Builder, result: Node) -> list[Node]:
    """Now and then a region has a second result that nothing uses, whose cotangent is zero."""
    if not body.choose.chance(0.25):
        return [result]
    return [result, body.choose.pick([body.params[0], *body.pool])]


def _around(op: ops.Remat | ops.Call, body: Builder, inner: Body, b: Builder, x: Node) -> Node:
    results = _with_a_spare(body, inner(body, replace(body.param(x), sharding=x.sharding)))
    return b.add_many(op, x, *body.captured, regions=(body.program(results),), like=results)[0]


def remat(inner: Body, b: Builder, x: Node) -> Node:
    op = ops.Remat(
        b.choose.pick(("nothing", "nothing", "dots", "everything")), b.choose.chance(0.5)
    )
    return _around(op, _inside(b), inner, b, x)


def _resharded_first(inner: Body, b: Builder, x: Node) -> Node:
    return inner(b, b.reshard(x, b.even_sharding(x.shape)))


def call(how: Wrapper, inner: Body, b: Builder, x: Node) -> Node:
    if how in ("custom_vjp", "saving_vjp") and b.forward_mode:
        how = "custom_jvp"
    is_plain = not (b.hidden or b.mesh.named("manual"))
    if how == "auto_axes" and not b.explicit:
        how = "explicit_axes" if is_plain else "jit"
    body = _inside(b)
    body.mesh = ops.Call(how).mesh_within(b.mesh)
    if how == "explicit_axes":
        inner = partial(_resharded_first, inner)
    # A custom rule has no derivative by what it closes over.
    closes = how in ("jit", "checkify") and b.choose.chance(0.5)
    return _around(ops.Call(how, closes), body, inner, b, x)


def _with_rows(b: Builder, x: Node) -> Node:
    return x if x.rank > 1 else b.add(ops.BroadcastInDim((2, *x.shape), (1,) * x.rank), x)


def vmap(inner: Body, b: Builder, x: Node) -> Node:
    choose, body = b.choose, _inside(b)
    x = _with_rows(b, x)
    dim = choose.below(x.rank)
    fitting = [axis for axis in b.free_axes if x.shape[dim] % b.mesh.axis(axis).size == 0]
    split = (choose.pick(fitting),) if fitting and choose.chance(0.6) else ()
    body.hidden += split
    row = x.type.shaped(x.shape[:dim] + x.shape[dim + 1 :])
    sharding = body.even_sharding(row.shape)
    if b.explicit or choose.chance(0.5):
        x = b.reshard(x, Sharding((*sharding.dims[:dim], split, *sharding.dims[dim:])))
    result = inner(body, replace(body.param(x, row), sharding=sharding))
    named = tuple(axis for axis in split if axis in b.mesh.named("auto"))
    in_dims = (dim, *[None] * len(body.captured))
    op = ops.Vmap(in_dims, choose.below(result.rank + 1), named, choose.chance(0.5))
    return b.add_many(op, x, *body.captured, regions=(body.program([result]),), like=[result])[0]


def scan(inner: Body, b: Builder, x: Node) -> Node:
    """Applies the body to the running sums of the rows."""
    x, body = _with_rows(b, x), _inside(b)
    row = x.type.shaped(x.shape[1:])
    if b.explicit:  # JAX will not scan along an explicit axis.
        x = b.reshard(x, Sharding(((), *b.even_sharding(row.shape).dims)))
    start = _everywhere(b, b.fresh(row))
    total = body.summed(body.plus(body.param(start), body.param(x, row)), x.shape[0])
    result = _everywhere(b, inner(body, total))
    op, program = ops.Scan(b.choose.chance(0.3)), body.program([total, result])
    return b.add_many(op, start, x, *body.captured, regions=(program,), like=[total, result])[1]


def shard_map(inner: Body, b: Builder, x: Node) -> Node:
    if not b.free_axes:
        return inner(b, x)
    body = regions.manual_region(b, x, partly=0.2)
    results = _with_a_spare(body, inner(body, body.pool[0]))
    checked = body.may_check_vma() and b.choose.chance(0.6)
    return body.close([body.exit_spec(each, checked) for each in results], checked)[0]


WRAPPERS: dict[Callable[[Body, Builder, Node], Node], float] = {
    grad: 5,
    jvp: 2,
    vmap: 4,
    shard_map: 5,
    scan: 1.5,
    remat: 1.5,
    partial(call, "jit"): 0.7,
    partial(call, "custom_vjp"): 1,
    partial(call, "saving_vjp"): 0.6,
    partial(call, "custom_jvp"): 0.4,
    partial(call, "checkify"): 0.7,
    partial(call, "auto_axes"): 1.2,
}
