"""`assert_equivalent`: checks hand-sharded code against a reference, on many meshes."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from msgspec.structs import replace

from shardcheck.api import consistency, differences, examples, repairs
from shardcheck.api.consistency import failure, measured
from shardcheck.api.differences import Difference
from shardcheck.api.examination import Examination, Job, Options, examining, first_line
from shardcheck.api.meshes import MeshSearch
from shardcheck.api.proof import Proof
from shardcheck.errors import UnprovedError, UsageError
from shardcheck.hlo.importing.module import with_even_ends
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.data import Scattered
from shardcheck_oracles.infer import program_types
from shardcheck_oracles.measuring import FEW_SAMPLES, MANY_SAMPLES, is_judged
from shardcheck_oracles.tensor import NAMES, InvalidCaseError, require

if TYPE_CHECKING:
    from shardcheck.child.tracing import Arguments, Traced

_MESHES_RUN, _MESHES_DIFFERENCED = 2, 3
_MOST_ELEMENTS = 1 << 27
"""Of all values together, each of which the oracle holds in 8 bytes."""


class _Function(NamedTuple):
    traced: Traced
    case: Case


def _read(traced: Traced, name: str, examination: Examination) -> _Function:
    module = examination.module(traced, name)
    stand_ins = {
        step.source
        for step in module.case.program.walk()
        if isinstance(step.op, ops.Constant) and isinstance(step.op.data, Scattered)
    }
    if stand_ins:
        reasons = ", ".join(dict.fromkeys(each.reason for each in module.importer.lacking))
        raise UnprovedError(f"the oracle has no reference for {reasons}, at {min(stand_ins)}")
    if sum(type_.size for type_ in module.types.values()) > _MOST_ELEMENTS:
        raise UnprovedError(
            f"the values of {name} have over {_MOST_ELEMENTS:,} elements; give smaller examples"
        )
    return _Function(traced, replace(with_even_ends(module.case), suite="function", measured=True))


def _with_data(case: Case, source: Case) -> Case:
    pairs = zip(case.inputs, source.inputs, strict=True)
    return replace(case, inputs=tuple(replace(own, data=other.data) for own, other in pairs))


def _differences(found: Case, wanted: Case, samples: int) -> list[Difference]:
    pairs = zip(measured(found, samples).outputs, measured(wanted, samples).outputs, strict=True)
    return [Difference.between(*pair) for pair in pairs]


def _require_same_outputs(sharded: _Function, reference: _Function, where: str) -> None:
    __tracebackhide__ = True
    found, wanted = (
        {
            name: program_types(each.case)[value].shape
            for name, value in zip(each.traced.outputs, each.case.program.returns, strict=True)
        }
        for each in (sharded, reference)
    )
    if list(found.values()) != list(wanted.values()):
        lines = [
            f"{name}: {found.get(name, 'absent')}, in the reference {wanted.get(name, 'absent')}"
            for name in found | wanted
            if found.get(name) != wanted.get(name)
        ]
        raise failure(f"the results differ in shape {where}", lines)


class _Comparison:
    def __init__(
        self,
        examination: Examination,
        arguments: Arguments,
        references: Sequence[_Function],
        seed: int,
    ) -> None:
        self.examination, self.arguments, self.references = examination, arguments, references
        own = examples.with_own(references[0].case, arguments.contents)
        self.data = {
            "the example values": own,
            "generated values": examples.varied(own, 2 * seed),
            "generated values of both signs": examples.varied(own, 2 * seed + 1, keeps_signs=False),
        }
        self.to_run: list[list[Job]] = []
        self._differenced = 0

    def on_mesh(self, functions: Sequence[_Function], sizes: Mapping[str, int]) -> None:
        """`functions` are the sharded one, and perhaps its gradient."""
        __tracebackhide__ = True
        mesh = " ".join(f"{name}={size}" for name, size in sizes.items())
        require(functions[0].case.mesh.size > 1, "it shards nothing")
        for function, reference in zip(functions, self.references, strict=True):
            _require_same_outputs(function, reference, f"on the mesh {mesh}")
            for label, data in self.data.items():
                where = f"on the mesh {mesh}, with {label}"
                found = self._compared(function, reference, data, sizes, where)
                dtypes = [NAMES[each.wanted.array.dtype] for each in found]
                masks = [is_judged(each.wanted) for each in found]
                self.examination.proof.add(function.traced.outputs, dtypes, masks)
        if functions[1:] and self._differenced < _MESHES_DIFFERENCED:
            self._differenced += 1
            forward = _with_data(functions[0].case, self.data["generated values"])
            consistency.require_true_gradient(
                forward,
                functions[1].case,
                functions[1].traced,
                self.arguments,
                self.examination,
                f"on the mesh {mesh}",
            )
        self.examination.proof.add_mesh(mesh)
        self.examination.proof.screens += len(functions) * len(self.data)
        self.examination.tell(f"{mesh}: equal")
        if functions[0].case.devices_needed <= self.examination.context.devices:
            own = self.data["the example values"]
            topics = zip(functions, ("value", "gradient"), strict=False)
            self.to_run.append(
                [
                    Job(replace(_with_data(f.case, own), topic=t), f.traced.outputs)
                    for f, t in topics
                ]
            )

    def _compared(
        self,
        function: _Function,
        reference: _Function,
        data: Case,
        sizes: Mapping[str, int],
        where: str,
    ) -> list[Difference]:
        __tracebackhide__ = True
        case, wanted = _with_data(function.case, data), _with_data(reference.case, data)
        for samples in (FEW_SAMPLES, MANY_SAMPLES):
            found = _differences(case, wanted, samples)
            wrong = [place for place, each in enumerate(found) if each.wrong.any()]
            if not wrong:
                consistency.require_equal_replicas(case, where)
                return found

        def is_right(edited: Case) -> bool:
            is_equal = not any(each.wrong.any() for each in _differences(edited, wanted, 1))
            return is_equal and not measured(edited, 1).disagreement

        first, names = wrong[0], function.traced.outputs
        made = [s.source for s in case.program.steps if case.program.returns[first] in s.results]
        disagreement = measured(case).disagreement
        raise failure(
            f"{names[first]} differs from the reference {where}",
            [
                differences.places(found[first], differences.placement(case, first), case.mesh),
                differences.relation(found[first], sizes),
                *(differences.replicas(disagreement) if disagreement else ()),
                repairs.cure(case, is_right) or (f"it comes from {made[0]}" if made else None),
                f"{len(wrong) - 1} more differ, as {names[wrong[1]]} does" if wrong[1:] else None,
            ],
        )


def _reason(error: Exception) -> str:
    """Without sizes, so that the meshes with one reason are counted together."""
    return f"{type(error).__name__}: {re.sub(r'(?<![a-z])[0-9]+', 'N', first_line(error))}"


def _search(
    comparison: _Comparison,
    sharded: Callable[..., Any],
    axes: Sequence[str],
    gradients: Sequence[bool],
) -> None:
    __tracebackhide__ = True
    examination, arguments = comparison.examination, comparison.arguments
    search, errors, used = MeshSearch(axes, arguments.dimensions), [], set()
    for sizes in examination.in_time(search):
        try:
            traces = [arguments.trace_on(sharded, sizes, gradient=each) for each in gradients]
        except Exception as error:  # What is refused aloud cannot be silently wrong.
            errors.append(error)
            examination.drop(_reason(error))
            continue
        search.accept(sizes)
        if max(sizes.values()) == 1:  # It tells whether the function can be traced at all.
            continue
        try:
            functions = [_read(each, "the sharded function", examination) for each in traces]
            comparison.on_mesh(functions, sizes)
        except (InvalidCaseError, UsageError) as error:
            examination.drop(_reason(error))
        else:
            used |= {name for name, size in sizes.items() if size > 1}
    if errors and not search.accepted:
        raise AssertionError(
            f"the sharded function raises on every mesh, and the reference does not: {errors[0]}"
        ) from errors[0]
    if unused := [name for name in axes if name not in used]:
        raise UnprovedError(
            f"no mesh with several devices along {', '.join(unused)} could be checked\n"
            f"{examination.proof}"
        )


def assert_equivalent(
    sharded: Callable[..., Any],
    reference: Callable[..., Any],
    *example_args: Any,
    axes: Sequence[str] | str | None = None,
    gradients: bool = False,
    static_argnums: Sequence[int] | int = (),
    seed: int = 0,
    **options: Unpack[Options],
) -> Proof:
    """Raises `AssertionError` if `sharded` does not compute what `reference` does.

    With `axes`, it is traced under many meshes of those axes. Without, it keeps its own mesh.
    """
    __tracebackhide__ = True
    from shardcheck.child.tracing import Arguments

    axes = (axes,) if isinstance(axes, str) else tuple(axes or ())
    require(len(set(axes)) == len(axes), f"the axes {axes} repeat a name")
    kinds = [False, True] if gradients else [False]
    with examining("assert_equivalent", options, needs_backend=False) as examination:
        arguments = Arguments(example_args, static_argnums)
        references = [
            _read(arguments.trace_unsharded(reference, gradient=each), "the reference", examination)
            for each in kinds
        ]
        comparison = _Comparison(examination, arguments, references, seed)
        if axes:
            _search(comparison, sharded, axes, kinds)
        else:
            traces = [arguments.trace(sharded, gradient=each) for each in kinds]
            functions = [_read(each, "the sharded function", examination) for each in traces]
            mesh = functions[0].case.mesh
            if mesh.size == 1:
                raise UnprovedError("the sharded function uses one device; name its axes in `axes`")
            comparison.on_mesh(functions, dict(zip(mesh.names, mesh.shape, strict=True)))
        if not comparison.to_run:
            examination.drop("the backend has too few devices for any of these meshes")
        examination.run(job for jobs in comparison.to_run[:_MESHES_RUN] for job in jobs)
    return examination.proof
