"""Programs as Python functions, and their regions as nested ones."""

from collections.abc import Sequence
from typing import assert_never

from shardcheck.lowering.expressions import collective_source, op_source, tupled
from shardcheck.lowering.literals import sharding_source, spec_source
from shardcheck_oracles import ops
from shardcheck_oracles.infer import Types
from shardcheck_oracles.mesh import Mesh, Sharding
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.tensor import InvalidCaseError

_POLICIES = {
    "nothing": "",
    "dots": ", policy=jax.checkpoint_policies.dots_saveable",
    "offloaded_dots": (
        ", policy=jax.checkpoint_policies.offload_dot_with_no_batch_dims('device', 'pinned_host')"
    ),
}


def names(values: Sequence[int]) -> list[str]:
    return [f"v{value:d}" for value in values]


def _function(name: str, params: Sequence[str], body: Sequence[str]) -> list[str]:
    return [f"def {name}({', '.join(params)}):", *(f"    {line}" for line in body)]


def _constrained(name: str, sharding: Sharding, mesh: Mesh) -> str:
    if not mesh.named("explicit"):
        function = "lax.with_sharding_constraint"
    else:
        function = "constrain" if mesh.named("auto") else "jax.sharding.reshard"
    return f"{function}({name}, {spec_source(sharding)})"


class Writer:
    def __init__(self, types: Types) -> None:
        self.types = types

    def function(self, name: str, program: Program, mesh: Mesh) -> list[str]:
        body = [line for step in program.steps for line in self._step(step, mesh)]
        returned = f"return {tupled(names(program.returns))}"
        return _function(name, names(program.params), [*body, returned])

    def stepwise(self, name: str, program: Program, mesh: Mesh) -> list[str]:
        """A function that dispatches each step by itself."""
        body = []
        for step in program.steps:
            results, args = names(step.results), names(step.operands)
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
                args = names(params)
            donate = ", donate=0" * move.donate
            call = f"jit_call({function}, {tupled(args)}, {tupled(targets)}, log, options{donate})"
            body.append(f"{tupled(results)} = {call}")
        returned = f"return {tupled(names(program.returns))}"
        return _function(name, ["log", *names(program.params)], [*body, returned])

    def _step(self, step: Step, mesh: Mesh) -> list[str]:
        op, results, args = step.op, names(step.results), names(step.operands)
        sharding = step.sharding()
        if isinstance(op, ops.Reshard) and sharding:
            return [f"{results[0]} = {_constrained(args[0], sharding, mesh)}"]
        if isinstance(op, ops.AnyRegionOp):
            lines = self._regions(op, step, mesh)
        else:
            lines = [f"{', '.join(results)} = {self._expression(op, step, mesh)}"]
        pairs = zip(results, step.shardings, strict=False)
        return lines + [f"{name} = {_constrained(name, s, mesh)}" for name, s in pairs if s]

    def _expression(self, op: ops.AnyPlainOp | ops.AnyCollective, step: Step, mesh: Mesh) -> str:
        explicit = bool(mesh.named("explicit"))
        wrapped = explicit and bool(step.operands)
        args = [f"a{i}" for i in range(len(step.operands))] if wrapped else names(step.operands)
        if isinstance(op, ops.AnyCollective):
            source = collective_source(op, args)
        else:
            sharding = step.sharding()
            out = (
                f", out_sharding=out_sharding({spec_source(sharding)})"
                if explicit and sharding
                else ""
            )
            source = op_source(op, args, [self.types[value] for value in step.operands], out)
        if not wrapped:
            return source
        specs = [self._spec(step, index) for index in range(len(step.results))]
        operands, fallback = tupled(names(step.operands)), tupled(specs) if specs[1:] else specs[0]
        function = f"lambda {', '.join(args)}: {source}"
        return f"typed({op.name!r}, {function}, {operands}, {fallback}, retried)"

    def _spec(self, step: Step, index: int) -> str:
        rank = self.types[step.results[index]].rank
        return spec_source(step.sharding(index) or Sharding.replicated(rank))

    def _regions(self, op: ops.AnyRegionOp, step: Step, mesh: Mesh) -> list[str]:
        inner = mesh.with_manual(op.axes) if isinstance(op, ops.ShardMap) else mesh
        functions = [f"region{step.results[0]:d}_{i}" for i in range(len(step.regions))]
        lines = []
        for name, region in zip(functions, step.regions, strict=True):
            lines += self.function(name, region, inner)
        call = self._call(op, step, functions, mesh)
        return [*lines, f"{tupled(names(step.results))} = {call}"]

    def _call(self, op: ops.AnyRegionOp, step: Step, functions: list[str], mesh: Mesh) -> str:
        body, args, explicit = functions[-1], names(step.operands), mesh.named("explicit")

        match op:
            case ops.ShardMap():
                return _shard_map(op, body, args, mesh)
            case ops.While():
                listed = ", ".join(["*carry", *args[op.carries :]])
                going, after = (f"{function}({listed})" for function in functions)
                after = f"tuple(map(like, {after}, carry))" if explicit else after
                carries = tupled(args[: op.carries])
                return f"lax.while_loop(lambda carry: {going}[0], lambda carry: {after}, {carries})"
            case ops.Scan():
                carries, stacks, rest = map(tupled, op.parts(args))
                return f"scan({body}, {carries}, {stacks}, {rest}, {op.reverse}, {op.unroll})"
            case ops.Switch():
                if explicit:
                    specs = tupled([self._spec(step, i) for i in range(len(step.results))])
                    functions = [
                        f"lambda *a: tuple(map(constrain, {f}(*a), {specs}))" for f in functions
                    ]
                return f"lax.switch({args[0]}, [{', '.join(functions)}], {', '.join(args[1:])})"
            case ops.Remat():
                return f"jax.checkpoint({body}{_POLICIES[op.saved]})({', '.join(args)})"
            case ops.Vmap():
                spmd = f", spmd_axis_name={op.spmd_axes}" if op.spmd_axes else ""
                return f"jax.vmap({body}, {op.in_dims}, {op.out_dim}{spmd})({', '.join(args)})"
            case ops.Jvp() | ops.Grad():
                seed, *passed = args
                x, passed[op.wrt] = passed[op.wrt], "x"
                function = f"lambda x: {body}({', '.join(passed)})[0]"
                if isinstance(op, ops.Grad):
                    return f"(gradient({function}, {x}, {seed}),)"
                tangent = f"like({seed}, {x})" if explicit else seed
                return f"jax.jvp({function}, ({x},), ({tangent},))[1:]"
            case ops.Fold():
                inputs, starts = tupled(args[: len(args) // 2]), tupled(args[len(args) // 2 :])
                return f"lax.reduce({inputs}, {starts}, lambda a, b: {body}(*a, *b), {op.dims})"
            case ops.SortBy():
                raise InvalidCaseError("JAX has no sort with a comparator")
            case _:
                assert_never(op)


def _shard_map(op: ops.ShardMap, body: str, args: Sequence[str], mesh: Mesh) -> str:
    if explicit := set(mesh.named("explicit")) & set(op.axes):
        # On explicit axes, an operand's type must agree with its spec.
        args = [
            f"jax.sharding.reshard({arg}, {spec_source(spec.only(explicit))})"
            for arg, spec in zip(args, op.in_specs, strict=True)
        ]
    if any(spec.unreduced for spec in op.out_specs):
        pending = tuple(spec.unreduced for spec in op.out_specs)
        body = f"lambda *a: tuple(map(as_unreduced, {body}(*a), {pending}))"
    in_specs, out_specs = (
        tupled([*map(spec_source, each)]) for each in (op.in_specs, op.out_specs)
    )
    options = "" if op.check_vma else ", check_vma=False"
    if len(op.axes) < len(mesh.axes):
        options += f", axis_names={{{', '.join(map(repr, op.axes))}}}"
    mapped = f"jax.shard_map({body}, in_specs={in_specs}, out_specs={out_specs}{options})"
    return f"{mapped}({', '.join(args)})"
