"""Programs as Python functions, and their regions as nested ones."""

from collections.abc import Collection, Sequence
from typing import assert_never

from shardcheck.lowering.expressions import collective_source, op_source, tupled
from shardcheck.lowering.literals import sharding_source, spec_source
from shardcheck_oracles import ops
from shardcheck_oracles.infer import Types
from shardcheck_oracles.mesh import Mesh, Sharding
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.rewrite import picked
from shardcheck_oracles.tensor import InvalidCaseError

_POLICIES = {
    "nothing": "",
    "dots": ", policy=jax.checkpoint_policies.dots_saveable",
    "everything": ", policy=jax.checkpoint_policies.everything_saveable",
    "offloaded_dots": (
        ", policy=jax.checkpoint_policies.offload_dot_with_no_batch_dims('device', 'pinned_host')"
    ),
}


_WRAPPED = {
    "jit": "jax.jit({})({})",
    "auto_axes": "{}({})",
    "explicit_axes": "{}({})",
    "custom_vjp": "with_custom_vjp({})({})",
    "saving_vjp": "with_saving_vjp({})({})",
    "custom_jvp": "with_custom_jvp({})({})",
    "checkify": "with_checks({})({})[1]",
}


def _function(name: str, params: Sequence[str], body: Sequence[str]) -> list[str]:
    """A value that is made only to be returned gets no name."""
    last, _, expression = body[-2].partition(" = ") if body[1:] else ("", "", "")
    if last.isidentifier() and body[-1] in (f"return {last}", f"return ({last},)"):
        body = [*body[:-2], body[-1].replace(last, expression)]
    return [f"def {name}({', '.join(params)}):", *(f"    {line}" for line in body)]


def _bare(items: Sequence[str]) -> str:
    """One item stands alone, as a person would write it."""
    return items[0] if len(items) == 1 else tupled(items)


def _constrained(name: str, sharding: Sharding, mesh: Mesh) -> str:
    """Explicit axes become part of the type, and automatic ones a constraint."""
    explicit, auto = mesh.named("explicit"), mesh.named("auto")
    if not explicit:
        return f"lax.with_sharding_constraint({name}, {spec_source(sharding)})"
    if not auto or sharding.unreduced or sharding.reduced:
        return f"jax.sharding.reshard({name}, {spec_source(sharding)})"
    typed = f"jax.sharding.reshard({name}, {spec_source(sharding.only(explicit))})"
    return f"lax.with_sharding_constraint({typed}, {spec_source(sharding.only(auto))})"


def _passed(op: ops.AnyRegionOp, count: int) -> Sequence[int]:
    """Which of a region's parameters it is given. It closes over the others."""
    match op:
        case ops.ShardMap(closes=True):
            specs = enumerate(op.in_specs)
            return [i for i, s in specs if not i or s.splitting or s.unreduced or s.reduced]
        case ops.Vmap(closes=True):
            return [i for i, dim in enumerate(op.in_dims) if dim is not None]
        case ops.Remat(closes=True) | ops.Call(closes=True):
            return range(min(count, 1))
        case ops.While():
            return range(op.carries)
        case ops.Scan():
            return range(op.carries + op.stacks)
        case ops.Derivative():
            return [op.wrt]
    return range(count)


class Writer:
    """On explicit axes, JAX may refuse the ops named in `retried`, or with None, any op."""

    def __init__(self, types: Types, retried: Collection[str] | None = None) -> None:
        self.types, self._retried = types, retried
        self._aliases: dict[int, str] = {}
        """For the values that a region closes over, and for scalars that are written in place."""
        self._checks_vma = False

    def names(self, values: Sequence[int]) -> list[str]:
        return [self._aliases.get(value, f"v{value:d}") for value in values]

    def _body(self, program: Program, mesh: Mesh) -> list[str]:
        return [line for step in program.steps for line in self._step(step, mesh)]

    def function(self, name: str, program: Program, mesh: Mesh) -> list[str]:
        body = self._body(program, mesh)
        returned = f"return {tupled(self.names(program.returns))}"
        return _function(name, self.names(program.params), [*body, returned])

    def stepwise(self, name: str, program: Program, mesh: Mesh) -> list[str]:
        """A function that dispatches each step by itself."""
        body = []
        for step in program.steps:
            results, args = self.names(step.results), self.names(step.operands)
            targets = [sharding_source(each) for each in step.shardings if each]
            if len(targets) != len(results):
                raise InvalidCaseError("each result of a stepwise program needs a sharding")
            move = step.op if isinstance(step.op, ops.Reshard) else ops.Reshard()
            if move.via == "device_put":
                body.append(
                    f"{results[0]} = jax.device_put({args[0]}, {targets[0]}, donate={move.donate})"
                )
                continue
            function = "lambda x: (x,)"
            if move.via != "jit":
                function = f"step{step.results[0]:d}"
                params = tuple(dict.fromkeys(step.operands))
                body += self.function(function, Program(params, (step,), step.results), mesh)
                args = self.names(params)
            donate = ", donate=0" * move.donate
            call = f"jit_call({function}, {tupled(args)}, {tupled(targets)}, log, options{donate})"
            body.append(f"{tupled(results)} = {call}")
        returned = f"return {tupled(self.names(program.returns))}"
        return _function(name, ["log", *self.names(program.params)], [*body, returned])

    def _step(self, step: Step, mesh: Mesh) -> list[str]:
        op, results, args = step.op, self.names(step.results), self.names(step.operands)
        sharding = step.sharding()
        if isinstance(op, ops.Reshard) and sharding:
            return [f"{results[0]} = {_constrained(args[0], sharding, mesh)}"]
        if isinstance(op, ops.Constant) and not op.type.rank and not sharding:
            self._aliases[step.results[0]] = self._expression(op, step, mesh)
            return []
        if isinstance(op, ops.AnyRegionOp):
            lines = self._regions(op, step, mesh)
        else:
            lines = [f"{', '.join(results)} = {self._expression(op, step, mesh)}"]
        pairs = zip(results, step.shardings, strict=False)
        return lines + [f"{name} = {_constrained(name, s, mesh)}" for name, s in pairs if s]

    def _expression(self, op: ops.AnyPlainOp | ops.AnyCollective, step: Step, mesh: Mesh) -> str:
        explicit, operands = mesh.named("explicit"), self.names(step.operands)
        may_be_refused = self._retried is None or op.name in self._retried
        wrapped = bool(explicit and operands) and may_be_refused
        args = [f"a{i}" for i in range(len(operands))] if wrapped else operands
        out, sharding = "", step.sharding()
        if isinstance(op, ops.AnyCollective):
            source = collective_source(op, args)
        else:
            if explicit and sharding:
                spec = spec_source(sharding.only(explicit), short=True)
                out = f", **while_explicit({spec})" if wrapped else f", out_sharding={spec}"
            source = op_source(op, args, [self.types[value] for value in step.operands], out, mesh)
        was_asked = sharding and out and out.removeprefix(", ") in source
        if wrapped:
            function = f"lambda {', '.join(args)}: {source}"
            specs = self._specs(step, mesh)
            source = f"typed({op.name!r}, {function}, {tupled(operands)}, {specs}, retried)"
        if was_asked and isinstance(op, ops.Library):
            return f"sharded_as({self._specs(step, mesh)}, {source})"
        return source

    def _shardings(self, step: Step) -> list[Sharding]:
        ranks = enumerate(self.types[value].rank for value in step.results)
        return [step.sharding(index) or Sharding.replicated(rank) for index, rank in ranks]

    def _specs(self, step: Step, mesh: Mesh) -> str:
        """For results that are computed on automatic axes."""
        plain = (Sharding(each.dims).only(mesh.named("explicit")) for each in self._shardings(step))
        return _bare([*map(spec_source, plain)])

    def _varying(self, names: Sequence[str]) -> list[str]:
        """Under `check_vma`, JAX wants carries, branches and cotangents to vary alike."""
        return [f"varying({name})" if self._checks_vma else name for name in names]

    def _regions(self, op: ops.AnyRegionOp, step: Step, mesh: Mesh) -> list[str]:
        count, inner = len(step.regions[0].params), mesh
        operands = self.names(step.operands)
        own, given = operands[: len(operands) - count], operands[len(operands) - count :]
        lines, was_checked = [], self._checks_vma
        if isinstance(op, ops.Fold):
            own, given = operands, self.names(step.regions[0].params)
        elif isinstance(op, ops.ShardMap):
            inner, self._checks_vma = mesh.with_manual(op.axes), op.check_vma
            if explicit := set(mesh.named("explicit")) & set(op.axes):
                # On explicit axes, an operand's type must agree with its spec.
                typed = self.names(step.regions[0].params)
                for name, arg, spec in zip(typed, given, op.in_specs, strict=True):
                    lines.append(
                        f"{name} = jax.sharding.reshard({arg}, {spec_source(spec.only(explicit))})"
                    )
                given = typed
        elif isinstance(op, ops.Call):
            inner = op.mesh_within(mesh)
        passed = _passed(op, count)
        functions = [f"f{step.results[0]:d}{'_' * place}" for place in range(len(step.regions))]
        for name, region in zip(functions, step.regions, strict=True):
            closed = (place for place in range(count) if place not in passed)
            self._aliases |= {region.params[place]: given[place] for place in closed}
            params = self.names(picked(region.params, passed))
            lines += self._region(op, step, name, params, region, inner)
        self._checks_vma = was_checked
        call = self._call(op, step, functions, own, [given[place] for place in passed], mesh)
        return [*lines, f"{self._receivers(op, self.names(step.results))} = {call}"]

    @staticmethod
    def _receivers(op: ops.AnyRegionOp, results: Sequence[str]) -> str:
        if isinstance(op, ops.Scan):
            return f"{tupled(results[: op.carries])}, {tupled(results[op.carries :])}"
        return tupled(results) if isinstance(op, ops.While | ops.Fold) else ", ".join(results)

    def _region(
        self,
        op: ops.AnyRegionOp,
        step: Step,
        name: str,
        params: list[str],
        region: Program,
        mesh: Mesh,
    ) -> list[str]:
        body, returns = self._body(region, mesh), self.names(region.returns)
        if isinstance(op, ops.Switch) and mesh.named("explicit"):
            returns = [
                _constrained(*pair, mesh)
                for pair in zip(returns, self._shardings(step), strict=True)
            ]
        if isinstance(op, ops.Switch | ops.Derivative):
            returns = self._varying(returns)
        elif (
            isinstance(op, ops.ShardMap)
            and op.check_vma
            and not any(s.unreduced for s in op.in_specs)
        ):
            pairs = zip(returns, op.out_specs, strict=True)
            returns = [f"as_unreduced({v}, {s.unreduced})" if s.unreduced else v for v, s in pairs]
        returned = tupled(returns) if isinstance(op, ops.Fold) else _bare(returns)
        if isinstance(op, ops.While | ops.Scan):
            old, rows = params[: op.carries], params[op.carries :]
            new = self._varying(returns[: op.carries])
            if region is step.regions[-1]:
                if mesh.named("explicit"):
                    new = [
                        f"like({after}, {before})" for after, before in zip(new, old, strict=True)
                    ]
                returned = tupled(new)
            body, params = [f"{tupled(old)} = carry", *body], ["carry"]
            if isinstance(op, ops.Scan):
                body, params = [f"{tupled(rows)} = rows", *body], ["carry", "rows"]
                returned += f", {tupled(returns[op.carries :])}"
        return _function(name, params, [*body, f"return {returned}"])

    def _call(
        self,
        op: ops.AnyRegionOp,
        step: Step,
        functions: list[str],
        own: list[str],
        args: list[str],
        mesh: Mesh,
    ) -> str:
        """`own` are the operands that no region takes."""
        body, listed, explicit = functions[-1], ", ".join(args), mesh.named("explicit")
        passed = _passed(op, len(step.regions[0].params))
        match op:
            case ops.ShardMap():
                return f"{_shard_map(op, body, passed, mesh)}({listed})"
            case ops.While():
                return f"lax.while_loop({functions[0]}, {body}, {tupled(self._varying(args))})"
            case ops.Scan():
                carries, stacks = (
                    tupled(self._varying(args[: op.carries])),
                    tupled(args[op.carries :]),
                )
                options = ", reverse=True" * op.reverse + f", unroll={op.unroll}" * (op.unroll > 1)
                return f"lax.scan({body}, {carries}, {stacks}{options})"
            case ops.Switch():
                return f"lax.switch({own[0]}, [{', '.join(functions)}], {listed})"
            case ops.Remat():
                return f"jax.checkpoint({body}{_POLICIES[op.saved]})({listed})"
            case ops.Call(how="auto_axes") if explicit:
                options = f"axes={explicit}, out_sharding={self._specs(step, mesh)}"
                return f"jax.sharding.auto_axes({body}, {options})({listed})"
            case ops.Call(how="explicit_axes") if auto := mesh.named("auto"):
                options = f"axes={auto}, in_sharding={tupled(['P()'] * len(args))}"
                return f"jax.sharding.explicit_axes({body}, {options})({listed})"
            case ops.Call():
                return _WRAPPED[op.how].format(body, listed)
            case ops.Vmap():
                spmd = f", spmd_axis_name={op.spmd_axes}" if op.spmd_axes else ""
                return (
                    f"jax.vmap({body}, {picked(op.in_dims, passed)}, {op.out_dim}{spmd})({listed})"
                )
            case ops.Grad() | ops.Jvp():
                x, seed = self._varying([listed, own[0]])
                return _derivative(op, body, x, seed, on_explicit_axes=bool(explicit))
            case ops.Fold():
                inputs, starts = tupled(own[: len(own) // 2]), tupled(own[len(own) // 2 :])
                return f"lax.reduce({inputs}, {starts}, lambda a, b: {body}(*a, *b), {op.dims})"
            case ops.SortBy():
                raise InvalidCaseError("JAX has no sort with a comparator")
            case _:
                assert_never(op)


def _shard_map(op: ops.ShardMap, body: str, passed: Sequence[int], mesh: Mesh) -> str:
    in_specs = tupled([*map(spec_source, picked(op.in_specs, passed))])
    out_specs = _bare([*map(spec_source, op.out_specs)])
    options = "" if op.check_vma else ", check_vma=False"
    if len(op.axes) < len(mesh.axes):
        options += f", axis_names={{{', '.join(map(repr, op.axes))}}}"
    return f"jax.shard_map({body}, in_specs={in_specs}, out_specs={out_specs}{options})"


def _derivative(
    op: ops.Grad | ops.Jvp, body: str, x: str, seed: str, *, on_explicit_axes: bool
) -> str:
    if isinstance(op, ops.Jvp):
        tangent = f"like({seed}, {x})" if on_explicit_axes else seed
        if op.style == "jacobian":
            return f"contracted(jax.jacfwd({body})({x}), {seed}, {seed}.ndim)"
        if op.style == "linearized":
            return f"jax.linearize({body}, {x})[1]({tangent})"
        return f"jax.jvp({body}, ({x},), ({tangent},))[1]"
    if op.style == "jacobian":
        return f"contracted({seed}, jax.jacrev({body})({x}), {seed}.ndim)"
    if op.style == "linearized":
        return f"transposed({body}, {x}, {seed})"
    if op.style == "loss":
        return f"jax.grad(lambda x: weighted_sum({body}(x), {seed}))({x})"
    if on_explicit_axes:
        return f"gradient({body}, {x}, {seed})"
    return f"jax.vjp({body}, {x})[1]({seed})[0]"
