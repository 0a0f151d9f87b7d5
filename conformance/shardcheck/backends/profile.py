"""A vendor's profile: how to start the backend, what it claims, and which faults it admits."""

import math
import re
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from shardcheck.errors import UsageError
from shardcheck.platforms.options import DEFAULT_TIMEOUT, BackendOptions
from shardcheck.storage import formats
from shardcheck_generators.target import Target
from shardcheck_oracles import coverage, ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.outcome import Outcome
from shardcheck_oracles.run import LEVELS, NOT_CLAIMED, Finding, Level, Waiver
from shardcheck_oracles.scope import LONGEST_SECONDS, MAX_DEVICES
from shardcheck_oracles.tensor import DType

_MAX_BYTES = 1 << 20
_BACKEND_REFUSAL = re.compile(
    r"UNIMPLEMENTED|RESOURCE_EXHAUSTED|the backend has no|.*not found for platform"
)
_REFUSED = "claimed but refused"
Count = Annotated[int, Meta(ge=1, le=MAX_DEVICES)]


class Startup(Struct, frozen=True, forbid_unknown_fields=True):
    platform: str | None = None
    plugin: str | None = None
    devices: Count | None = None
    partitioner: Literal["shardy", "gspmd"] | None = None
    timeout: Annotated[float, Meta(gt=0, le=LONGEST_SECONDS)] = DEFAULT_TIMEOUT
    exclusive: bool | None = None
    reset: tuple[str, ...] = ()
    environment: dict[str, str] = {}
    device_groups: tuple[dict[str, str], ...] = ()
    """Environment variables that give each xdist worker devices of its own."""


class Claims(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What is left out is claimed in full."""

    level: Level = "transforms"
    meshes: tuple[Annotated[tuple[Count, ...], Meta(min_length=1, max_length=4)], ...] | None = None
    dtypes: tuple[DType, ...] | None = None
    ops: tuple[str, ...] | None = None
    collectives: tuple[str, ...] | None = None
    except_dtypes: dict[str, tuple[DType, ...]] = {}
    """For an op or a collective, the types that it is not claimed for."""

    def missing(self, case: Case) -> str | None:
        """Why the case is outside these claims, if it is."""
        reached = list(LEVELS)[: list(LEVELS).index(self.level) + 1]
        lacking = [
            f"level {level}"
            for level in LEVELS
            if level not in reached and case.suite in LEVELS[level]
        ]
        for side in case.sides:
            if self.meshes is not None:
                meshes = {sharding.mesh or side.mesh for sharding in side.shardings()}
                claimed = {_without_ones(shape) for shape in self.meshes}
                shapes = sorted({_without_ones(mesh.shape) for mesh in meshes} - claimed - {()})
                lacking += [f"mesh {'x'.join(map(str, shape))}" for shape in shapes]
            if self.dtypes is not None:
                lacking += sorted({t.dtype for t in case_types(side).values()} - set(self.dtypes))
            for step in side.program.walk():
                names = self.collectives if step.op.name in coverage.COLLECTIVES else self.ops
                plumbing = isinstance(step.op, ops.Constant | ops.Reshard)
                if names is not None and not plumbing and step.op.name not in names:
                    lacking.append(step.op.name)
        for use in coverage.uses(case) if self.except_dtypes else ():
            if use.dtype in self.except_dtypes.get(use.op, ()):
                lacking.append(f"{use.op} of {use.dtype}")
        return f"{NOT_CLAIMED}: {lacking[0]}" if lacking else None

    def narrowed(self, target: Target) -> Target:
        shapes = tuple(shape for shape in self.meshes or () if math.prod(shape) <= target.devices)
        return replace(target, dtypes=self.dtypes or target.dtypes, mesh_shapes=shapes)


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size > 1)


class Profile(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    backend: Startup = Startup()
    claims: Claims = Claims()
    waivers: tuple[Waiver, ...] = ()

    def backend_options(self, folder: Path, xdist_worker: int = 0) -> BackendOptions:
        """A relative plugin path starts from `folder`."""
        start = self.backend
        plugin = folder / Path(start.plugin).expanduser() if start.plugin else None
        if plugin and not plugin.is_file():
            raise UsageError(f"backend.plugin: there is no file {plugin}")
        groups = start.device_groups or ({},)
        return BackendOptions(
            start.platform,
            plugin,
            start.devices,
            start.partitioner,
            start.timeout,
            exclusive=start.exclusive,
            variables=start.environment,
            device_group=groups[xdist_worker % len(groups)],
            reset=start.reset,
        )

    def waiver(self, finding: Finding) -> str | None:
        return next((each.id for each in self.waivers if covers(each, finding)), None)


def covers(waiver: Waiver, finding: Finding) -> bool:
    dtypes = {given.type.dtype for given in finding.case.inputs}
    return (
        finding.shrunk
        and not finding.known
        and finding.verdict == waiver.verdict
        and set(waiver.ops) <= set(finding.ops)
        and bool(waiver.ops or not finding.ops)
        and waiver.message in finding.outcome.detail
        and bool(not waiver.dtypes or dtypes & set(waiver.dtypes))
    )


def is_backends_refusal(outcome: Outcome) -> bool:
    return outcome.verdict == "unsupported" and bool(_BACKEND_REFUSAL.match(outcome.detail))


def refusals_fail(outcome: Outcome) -> Outcome:
    """Under a profile only claimed cases are run. What JAX itself refuses is still unsupported."""
    if is_backends_refusal(outcome):
        return replace(outcome, verdict="error", detail=f"{_REFUSED}: {outcome.detail}")
    return outcome


def was_refused(outcome: Outcome) -> bool:
    return outcome.verdict == "unsupported" or outcome.detail.startswith(_REFUSED)


def _check_names(profile: Profile) -> None:
    plain = set(coverage.nameable_ops()) - set(coverage.COLLECTIVES)
    lists = {
        "claims.ops": (profile.claims.ops, plain),
        "claims.collectives": (profile.claims.collectives, set(coverage.COLLECTIVES)),
        "claims.except_dtypes": (
            tuple(profile.claims.except_dtypes),
            {*coverage.nameable_ops(), *coverage.MOVES},
        ),
    }
    for index, waiver in enumerate(profile.waivers):
        lists[f"waivers[{index}].ops"] = (waiver.ops, {*coverage.nameable_ops(), *coverage.MOVES})
        if not waiver.reason.strip() or not re.match(r"https?://\S+$", waiver.bug):
            raise ValueError(f"waivers[{index}] needs a reason, and a link in `bug`")
        if waiver.id in [each.id for each in profile.waivers[:index]]:
            raise ValueError(f"waivers[{index}].id: {waiver.id!r} is used twice")
    for key, (names, known) in lists.items():
        if unknown := sorted(set(names or ()) - known):
            raise ValueError(f"{key}: there is no op {unknown[0]!r}")


def read_profile(path: Path) -> Profile:
    try:
        profile = msgspec.toml.decode(formats.read_text(path, _MAX_BYTES), type=Profile)
        _check_names(profile)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise UsageError(f"{path}: {error}") from None
    return profile
