"""`assert_conforms`: checks a user's own function under many meshes and shardings."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from msgspec.structs import replace

from shardcheck.api import consistency, examples
from shardcheck.api.examination import Examination, Job, Options, examining, first_line
from shardcheck.api.placing import Placer, as_mesh
from shardcheck.api.proof import Proof
from shardcheck.errors import UnprovedError
from shardcheck.hlo.importing.module import Module, with_even_ends
from shardcheck.inputs.modules import fallback
from shardcheck.inputs.modules.cases import fitted, hazards, widest
from shardcheck_generators.choices import Choices
from shardcheck_oracles.case import Case
from shardcheck_oracles.mesh import Mesh, Sharding
from shardcheck_oracles.outcome import Outcome
from shardcheck_oracles.tensor import InvalidCaseError, require

if TYPE_CHECKING:
    from shardcheck.child.tracing import Arguments, Traced

_SMALL_ELEMENTS, _MOST_ELEMENTS = 1 << 23, 1 << 27
"""Of all values together. Above the first, only the example values keep their size."""
_DRAWS = 8
"""For a placement that splits something."""


def _variants(
    module: Module, arguments: Arguments, examination: Examination, seed: int
) -> list[Case]:
    """The example values and generated ones in their own types, and the latter in the widest."""
    context, whole = examination.context, replace(module.case, suite="function")
    elements = sum(type_.size for type_ in module.types.values())
    small = fitted(whole, context) if elements > _SMALL_ELEMENTS else with_even_ends(whole)
    if elements > _MOST_ELEMENTS:
        if small is None:
            raise UnprovedError("the function cannot be scaled to fit the memory budget")
        context.note(
            f"The function's values have over {_MOST_ELEMENTS:,} elements, so it is checked scaled "
            "down, on a corner of each example."
        )
    own = with_even_ends(whole) if elements <= _MOST_ELEMENTS else small
    assert own
    other = examples.varied(
        examples.with_own(small or own, arguments.contents), seed, integers=True
    )
    found = []
    for case in (examples.with_own(own, arguments.contents), other, widest(other, context)):
        try:
            consistency.require_equal_replicas(case, f"on the mesh {case.mesh}")
        except InvalidCaseError as error:
            examination.drop(first_line(error))
        else:
            found.append(case)
    return list(dict.fromkeys(found))


def _is_split(case: Case) -> bool:
    return any(case.mesh.extent(given.sharding.splitting) > 1 for given in case.inputs)


def _placements(variants: Sequence[Case], placer: Placer, seed: int) -> Iterator[Case]:
    for position, variant in enumerate(itertools.cycle(variants)):
        # Hypothesis refuses to draw inside another test of its own, as a user's may be.
        choose = Choices(random.Random(f"{seed} {position}").randrange)
        drawn = (placer.placed(variant, choose) for _ in range(_DRAWS))
        yield next(filter(_is_split, drawn), None) or placer.placed(variant, choose)


def _most_telling(jobs: Sequence[Job], passes: Mapping[int, Outcome], kinds: int) -> Iterator[Job]:
    """For each kind of generated data, the case with the most communication that is new."""
    covered: set[object] = set()

    def news(place: int) -> tuple[int, int]:
        found = passes[place].witnesses[0].collectives
        return len({(each.op, each.dtype) for each in found} - covered), len(found)

    for kind in range(max(kinds - 1, 1)):  # The user's own values come last in these turns.
        if places := [place for place in sorted(passes) if place % kinds == kind]:
            best = max(places, key=news)
            covered |= {(each.op, each.dtype) for each in passes[best].witnesses[0].collectives}
            yield jobs[best]


def _examine(jobs: Sequence[Job], kinds: int, examination: Examination) -> None:
    # The first has the user's own values, and is run whatever the time limit.
    examination.run(jobs[:1], is_due=True)
    if examination.can_screen:
        examination.run(_most_telling(jobs[1:], examination.screen(jobs[1:]), kinds))
    else:
        examination.run(jobs[1:])
    for mesh in examination.passed_meshes:
        examination.proof.add_mesh(str(Mesh.over(mesh.axes)))


def _is_like(case: Case, own: Case) -> bool:
    """In the user's own types and sizes."""
    return [given.type for given in case.inputs] == [given.type for given in own.inputs]


def _exposures(cases: Sequence[Case], examination: Examination) -> None:
    """One case for each risky instruction, and each way in which its operands were split."""
    found: dict[object, Case] = {}
    for case in itertools.chain(*(hazards(each, examination.context) for each in cases)):
        splits = tuple(tuple(map(bool, sharding.dims)) for sharding in case.shardings())
        found.setdefault((case.topic, splits), case)
    examination.look_for_exposures(found.values())


def _is_pin(entry: Any) -> bool:
    from shardcheck.child.tracing import is_placement

    return isinstance(entry, Sharding) or is_placement(entry)


def _pins(given: Any, count: int, spread: Callable[[], list[Any]], what: str) -> list[Any]:
    """Takes a prefix of the tree, or else a flat list with one for each array."""
    try:
        return spread()
    except ValueError as error:
        if isinstance(given, list | tuple) and len(given) == count and all(map(_is_pin, given)):
            return list(given)
        raise ValueError(
            f"{what} fits neither the {count} arrays nor their tree: {error}"
        ) from None


def _placer(
    examination: Examination,
    arguments: Arguments,
    traced: Traced,
    mesh: Mesh | None,
    in_shardings: Any,
    out_shardings: Any,
) -> Placer:
    from shardcheck.child.tracing import per_result

    inputs = _pins(
        in_shardings,
        len(arguments.names),
        lambda: arguments.per_array(in_shardings, _is_pin),
        "in_shardings",
    )
    outputs = _pins(
        out_shardings,
        len(traced.outputs),
        lambda: per_result(traced, out_shardings, _is_pin),
        "out_shardings",
    )
    inputs = [
        own if pin is None else pin for pin, own in zip(inputs, arguments.shardings, strict=True)
    ]
    pins = [pin for pin in (*inputs, *outputs) if pin is not None]
    named = (as_mesh(pin.mesh) for pin in pins if getattr(pin, "mesh", None) is not None)
    mesh = mesh or next(named, None) or arguments.mesh_in_context(as_mesh)
    require(mesh or not pins, "pinned shardings need a mesh")
    return Placer(examination.backend.target, mesh, inputs, outputs)


def assert_conforms(
    function: Callable[..., Any],
    *example_args: Any,
    mesh: Any = None,
    in_shardings: Any = None,
    out_shardings: Any = None,
    gradients: bool = False,
    static_argnums: Sequence[int] | int = (),
    cases: int = 12,
    seed: int = 0,
    **options: Unpack[Options],
) -> Proof:
    """Raises `AssertionError` if some sharding makes `function` differ from its NumPy meaning.

    `mesh` maps axis names to sizes. `in_shardings` and `out_shardings` are as for `jax.jit`, with
    None for what is to be searched.
    """
    __tracebackhide__ = True
    from shardcheck.child.tracing import Arguments, devices_named

    require(cases > 0, "cases must be above 0")
    mesh = None if mesh is None else as_mesh(mesh)
    needed = max(max(mesh.devices) + 1 if mesh else 0, devices_named(example_args, in_shardings))
    name = getattr(function, "__name__", "the function")
    with examining("assert_conforms", options, cpu_devices=needed) as examination:
        arguments = Arguments(example_args, static_argnums)
        forward = None
        for topic in ("value", "gradient") if gradients else ("value",):
            traced = arguments.trace(function, gradient=topic == "gradient")
            module = examination.module(traced, name)
            pinned_outputs = out_shardings if topic == "value" else None
            placer = _placer(examination, arguments, traced, mesh, in_shardings, pinned_outputs)
            variants = _variants(module, arguments, examination, seed)
            if not variants:
                continue
            if topic == "value":
                forward = variants[-1]
            elif forward and not module.importer.lacking:
                consistency.require_true_gradient(
                    forward, variants[-1], traced, arguments, examination, "on generated values"
                )
            placed = itertools.islice(_placements(variants, placer, seed), cases)
            jobs = [Job(replace(case, topic=topic), traced.outputs) for case in placed]
            _examine(jobs, len(variants), examination)
            examination.run(map(Job, fallback.cases(module, examination.context)))
            _exposures([job.case for job in jobs if _is_like(job.case, variants[0])], examination)
    return examination.proof
