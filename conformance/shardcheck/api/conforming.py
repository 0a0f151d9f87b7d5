"""`assert_conforms`: checks a user's own function under many meshes and shardings."""

import itertools
import random
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from shardcheck.backends.backend import Backend
from shardcheck.backends.checker import Checker
from shardcheck.errors import UnprovedError
from shardcheck.inputs.modules import fallback, parsing, values
from shardcheck.inputs.modules.cases import fitted, widest
from shardcheck.inputs.modules.module import Module, read_module
from shardcheck.inputs.workload import DEFAULT_MEMORY, Context
from shardcheck.platforms.options import DEFAULT_CPU_DEVICES, BackendOptions
from shardcheck.running.session import Session, new_summary
from shardcheck.storage import store
from shardcheck.triage.shrinking.shrink import is_valid
from shardcheck_generators import basics
from shardcheck_generators.choices import Choices
from shardcheck_generators.target import Target
from shardcheck_oracles.case import Case, Partitioner
from shardcheck_oracles.compiling import OptionValue
from shardcheck_oracles.data import Stored
from shardcheck_oracles.infer import program_types
from shardcheck_oracles.mesh import Axis, Mesh, Sharding
from shardcheck_oracles.run import Finding, Plan
from shardcheck_oracles.tensor import Array, Ints, require
from shardcheck_reports import text
from shardcheck_reports.finding import finding_lines
from shardcheck_reports.report import Report

_TRUE_SIZE_ELEMENTS = 1 << 22


def _pinned(spec: Any, shape: Ints, mesh: Mesh) -> Sharding:
    if not isinstance(spec, Sharding):
        dims = tuple((axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in spec)
        spec = Sharding(dims + ((),) * (len(shape) - len(dims)))
    sharding: Sharding = spec
    sharding.validate(len(shape), mesh)
    require(
        sharding.divides(shape, mesh), f"{sharding} does not divide the shape {shape} on {mesh}"
    )
    return sharding


class _Search:
    def __init__(
        self, target: Target, mesh: Mesh | None, pins: Sequence[Sequence[Any] | None]
    ) -> None:
        self.target, self.mesh, self.pins = target, mesh, pins

    def _shardings(
        self, choose: Choices, shapes: Sequence[Ints], mesh: Mesh, end: int
    ) -> list[Sharding]:
        pins = self.pins[end] or [None] * len(shapes)
        require(
            len(pins) == len(shapes), f"{len(pins)} shardings are given for {len(shapes)} arrays"
        )
        return [
            basics.fitting_sharding(choose, shape, mesh, mesh.names)
            if pin is None
            else _pinned(pin, shape, mesh)
            for shape, pin in zip(shapes, pins, strict=True)
        ]

    def placed(self, case: Case, choose: Choices) -> Case:
        """A function with a mesh of its own keeps it. Otherwise, meshes that fit are preferred."""
        types, mesh = program_types(case), case.mesh if case.mesh.size > 1 else self.mesh
        if mesh is None:
            sizes = {size for given in case.inputs for size in given.type.shape}
            meshes = [basics.mesh(choose, self.target, ["auto"]) for _ in range(3)]
            mesh = max(meshes, key=lambda each: any(size % each.size == 0 for size in sizes))
        given = self._shardings(choose, [each.type.shape for each in case.inputs], mesh, 0)
        outputs = self._shardings(choose, [types[v].shape for v in case.program.returns], mesh, 1)
        inputs = tuple(
            replace(old, sharding=new) for old, new in zip(case.inputs, given, strict=True)
        )
        return replace(case, mesh=mesh, inputs=inputs, outputs=tuple(outputs))


def _variants(
    module: Module, examples: Sequence[Array], context: Context, topic: str
) -> Iterator[Case]:
    """The example values in their own types, in turn with generated ones in the widest."""
    whole = replace(module.case, suite="function", topic=topic)
    pairs = zip(whole.inputs, examples, strict=True)
    own = replace(whole, inputs=tuple(replace(given, data=Stored.of(x)) for given, x in pairs))
    large = sum(type_.size for type_ in module.types.values()) > _TRUE_SIZE_ELEMENTS
    small = fitted(whole, context) if large else whole
    if small is None:
        raise UnprovedError("the function cannot be scaled to fit the memory budget")
    if large:
        context.note("The function is large, so it is checked scaled down, on generated values.")
    wide = widest(small, context)
    for seed in itertools.count(1):
        if seed % 3 == 1 and not large:
            yield own if seed % 2 else widest(own, context)
        else:
            yield values.with_model_data(wide if seed % 3 else small, seed)


def _message(report: Report, finding: Finding) -> str:
    lines = finding_lines(finding, report.summary.environment)
    steps = [
        step for step in finding.case.program.walk() if step.source and step.op.name in finding.ops
    ]
    first = [f"{steps[-1].op.name} goes wrong first, at {steps[-1].source}"] if steps else []
    return "\n".join([*first, *lines, f"  files   {report.folder / 'findings' / '1'}"])


def assert_conforms(
    function: Callable[..., Any],
    *example_args: Any,
    mesh: Mapping[str, int] | Mesh | None = None,
    in_shardings: Sequence[Any] | None = None,
    out_shardings: Sequence[Any] | None = None,
    gradients: bool = False,
    cases: int = 60,
    seed: int = 0,
    platform: str | None = None,
    plugin: str | Path | None = None,
    devices: int | None = None,
    partitioner: Partitioner | None = None,
    target: str | None = None,
    compiler_options: Mapping[str, OptionValue] | None = None,
    out: str | Path | None = None,
) -> None:
    """Raises `AssertionError` if some sharding makes `function` differ from its NumPy meaning.

    `mesh` maps axis names to sizes. `in_shardings` and `out_shardings` need it, and have a
    `PartitionSpec`, or None to search, for each array among the arguments or the results.
    With a `target`, it is compiled for that GPU and simulated, and no hardware is tested.
    """
    __tracebackhide__ = True
    from shardcheck.child import compat, tracing

    if mesh is not None and not isinstance(mesh, Mesh):
        sizes = getattr(mesh, "shape", mesh)  # JAX's own mesh will do too.
        mesh = Mesh.over(Axis(name, size) for name, size in sizes.items())
    require(mesh or not (in_shardings or out_shardings), "pinned shardings need a mesh")
    options = BackendOptions(
        platform,
        Path(plugin) if plugin else None,
        devices,
        partitioner,
        cpu_devices=max(DEFAULT_CPU_DEVICES, max(mesh.devices) + 1 if mesh else 0),
        target=target,
        compiler_options=tuple((compiler_options or {}).items()),
    )
    options.validate()
    # Lowering starts a backend, which would keep a TPU, or most of a GPU, from the worker.
    with compat.on_cpu_alone(devices or options.cpu_devices):
        traces = {"value": tracing.trace(function, example_args, gradient=False)}
        if gradients:
            traces["gradient"] = tracing.trace(function, example_args, gradient=True)
    require(traces["value"].examples, "the function needs an array among its arguments")
    folder = Path(out or tempfile.mkdtemp(prefix="shardcheck-"))
    with Backend(options) as backend:
        writer = store.RunWriter(
            folder, new_summary(backend, "assert_conforms", Plan(), seed, strict=True)
        )
        context = Context(backend.first, DEFAULT_MEMORY, writer.add_note, writer.add_gap)

        def jobs() -> Iterator[Case]:
            for kind, traced in traces.items():
                name = getattr(function, "__name__", "the function")
                module = read_module(parsing.parse(traced.text, "mlir", name, backend.first), name)
                search = _Search(
                    backend.target, mesh, (in_shardings, out_shardings if kind == "value" else None)
                )
                yield from fallback.cases(module, context)
                variants = _variants(module, traced.examples, context, kind)
                for position, variant in enumerate(itertools.islice(variants, cases)):
                    # Hypothesis refuses to draw inside another test of its own, as a user's may be.
                    choose = Choices(random.Random(f"{seed} {position}").randrange)
                    if is_valid(case := search.placed(variant, choose)):
                        yield case

        session = Session(backend, writer)

        def check(checker: Checker, case: Case) -> None:
            if not writer.report.failures:
                session.check(checker, case)

        wanted = itertools.takewhile(lambda _: not writer.report.failures, jobs())
        session.spread(backend.checkers(None, most=4), wanted, check)
        report = session.finish(complete=True)
    if report.findings:
        raise AssertionError(_message(report, report.findings[0]))
    if not out:
        shutil.rmtree(folder)
    if report.status:
        raise UnprovedError(
            "\n".join(
                [
                    text.verdict(report),
                    *report.harness_failures[:1],
                    *(why for _, why in report.reasons),
                ]
            )
        )
    for note in report.summary.notes:
        warnings.warn(note, stacklevel=2)
