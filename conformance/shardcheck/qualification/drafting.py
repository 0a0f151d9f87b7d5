"""Drafts a profile for a new backend, from what it accepts of the must-pass list."""

import json
import math
from collections.abc import Callable, Iterable, Mapping

from shardcheck.backends.backend import Backend
from shardcheck.backends.profile import is_backends_refusal
from shardcheck.qualification import mustpass
from shardcheck.running.levels import REQUIRED_OPS
from shardcheck_oracles import coverage
from shardcheck_oracles.case import Case
from shardcheck_oracles.run import Level

_TRIES = 3


def _accepted(
    backend: Backend, keys: Callable[[Case], Iterable[object]], cases: list[Case]
) -> set[object]:
    """The keys for which one of the smallest cases is not refused."""
    accepted: set[object] = set()
    refused: dict[object, int] = {}
    for case in cases:
        untried = [
            key for key in keys(case) if key not in accepted and refused.get(key, 0) < _TRIES
        ]
        if untried and backend.first.judged(case).verdict != "unsupported":
            accepted.update(keys(case))
        elif len(untried) == 1:
            refused[untried[0]] = refused.get(untried[0], 0) + 1
    return accepted


def _refused_pairs(backend: Backend, cases: list[Case], names: set[object]) -> dict[str, list[str]]:
    """For each accepted op, the types in which the backend refuses it all the same."""
    tried: dict[tuple[str, str], int] = {}
    accepted: set[tuple[str, str]] = set()
    for case in cases:
        pairs = {(use.op, use.dtype) for use in coverage.uses(case)}
        open_ = [pair for pair in pairs - accepted if tried.get(pair, 0) < _TRIES]
        hopeless = len(open_) < len(pairs - accepted) or not _names(case) <= names
        if not open_ or hopeless:
            continue
        if not is_backends_refusal(backend.first.judged(case)):
            accepted |= pairs
        else:
            tried |= {pair: tried.get(pair, 0) + 1 for pair in open_}
    refused: dict[str, list[str]] = {}
    for op, dtype in sorted(set(tried) - accepted):
        refused.setdefault(op, []).append(dtype)
    return refused


def _names(case: Case) -> set[str]:
    return {step.op.name for step in case.program.walk()}


def _shape(case: Case) -> list[tuple[int, ...]]:
    return [tuple(size for size in case.mesh.shape if size > 1) or (1,)]


def _highest_level(accepted: set[object]) -> Level:
    highest: Level = "placement"
    for level, required in REQUIRED_OPS.items():
        if not accepted.issuperset(required):
            break
        highest = level
    return highest


def draft(backend: Backend) -> str:
    found, options = backend.environment, backend.options
    listed = mustpass.load().for_tier(mustpass.tier_for(found.devices))
    cases = [case for case in listed if not case.law and not case.topic.startswith("sweep")]
    cases.sort(key=lambda case: sum(1 for _ in case.program.walk()))
    names = _accepted(backend, _names, cases)
    moving = [case for case in cases if case.suite == "collectives"]
    accepted = _accepted(backend, _shape, moving)
    shapes = {shape for case in moving for shape in _shape(case)}
    settings = {
        "platform": options.platform,
        "plugin": options.plugin and str(options.plugin.resolve()),
        "devices": found.devices,
    }
    claims = {
        "level": _highest_level(names),
        "meshes": None if accepted == shapes else sorted(shapes & accepted, key=math.prod),
        "dtypes": found.dtypes,
        "collectives": [name for name in coverage.COLLECTIVES if name in names],
        "ops": [n for n in coverage.all_op_names() if n in names and n not in coverage.COLLECTIVES],
    }
    lines = [f"name = {json.dumps(found.device_kind or found.platform)}"]
    excepted = _refused_pairs(backend, cases, names)
    tables: dict[str, Mapping[str, object]] = {"backend": settings, "claims": claims}
    if excepted:
        tables["claims.except_dtypes"] = excepted
    for table, values in tables.items():
        lines += ["", f"[{table}]"]
        lines += [
            f"{key} = {json.dumps(value)}" for key, value in values.items() if value is not None
        ]
    return "\n".join(lines)
