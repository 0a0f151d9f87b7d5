"""Turns what a backend did into a verdict, by looking at every device's buffer."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from shardcheck_oracles import layout, ops, propagation
from shardcheck_oracles.accuracy import STANDARD, Accuracy
from shardcheck_oracles.bounds import Value
from shardcheck_oracles.case import Case
from shardcheck_oracles.expected import expected_outputs
from shardcheck_oracles.measuring import FEW_SAMPLES, MANY_SAMPLES
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.outcome import Buffers, Mismatch, Observation, Outcome, Witness
from shardcheck_oracles.tensor import Array, Ints, TensorType, cut, require, widen

_PLACES_KEPT = 256
NOTHING_JUDGED = "no element is judged: the spec or its error bound allows any value"
COLLAPSED = "both sides compiled to the same communication"


def differs(found: Array, wanted: Array, slack: Array | None) -> Array:
    """Marks the wrong elements. NaN equals NaN, and zeros of either sign are equal."""
    same = (found == wanted) | ((found != found) & (wanted != wanted))
    if slack is not None:
        same = same | ((slack > 0) & (abs(found * 1.0 - wanted) <= slack)) | (slack == np.inf)
    return np.asarray(np.logical_not(same))


def is_bitwise(case: Case) -> bool:
    """Plain transfers must keep every bit but a NaN's payload.

    Compiled code may move data by adding zeros, and JAX compiles some transfers, whose collectives
    may widen a narrow float.
    """
    return case.execution == "stepwise" and all(
        isinstance(step.op, ops.Reshard) and step.op.via == "device_put"
        for step in case.program.steps
    )


def claims(case: Case, output: int, wanted: Value) -> list[tuple[Ints, Value]]:
    """What an output must be: sets of devices, each with the value that its buffers add up to."""
    sharding = case.outputs[output]
    mesh = sharding.mesh or case.mesh
    windows = layout.windows(wanted.array.shape, sharding, mesh)
    return [
        (
            tuple(mesh.devices[position] for position in group),
            wanted.map(partial(cut, window=windows[group[0]])),
        )
        for group in layout.groups(mesh, sharding.unreduced)
    ]


def _wrong_places(found: Sequence[Array], wanted: Value, bitwise: bool) -> Array:
    if len(found) > 1:
        return differs(np.sum([widen(x) for x in found], 0), widen(wanted.array), wanted.slack)
    if found[0].tobytes() == wanted.array.tobytes():
        return np.zeros(0, bool)
    if bitwise:
        raw = f"V{wanted.array.itemsize}"
        both_nan = (found[0] != found[0]) & (wanted.array != wanted.array)
        return np.asarray((found[0].view(raw) != wanted.array.view(raw)) & ~both_nan)
    return differs(widen(found[0]), widen(wanted.array), wanted.slack)


def _judge_output(case: Case, output: int, wanted: Value, buffers: Buffers) -> Outcome | None:
    sharding = case.outputs[output]
    mesh = sharding.mesh or case.mesh
    if set(buffers) != set(mesh.devices):
        detail = f"wrong devices: output {output} is on {sorted(buffers)}, not on {mesh}"
        return Outcome("mismatch", detail)
    wrong: dict[int, Ints] = {}
    detail, bitwise = "", is_bitwise(case)
    for devices, part in claims(case, output, wanted):
        found = [buffers[device] for device in devices]
        for device, array in zip(devices, found, strict=True):
            if (array.shape, array.dtype) != (part.array.shape, part.array.dtype):
                held = f"{array.dtype}{list(array.shape)}, not {TensorType.of(part.array)}"
                return Outcome("mismatch", f"wrong type: device {device} holds {held}")
        places = np.flatnonzero(_wrong_places(found, part, bitwise))
        if places.size:
            wrong |= dict.fromkeys(devices, tuple(places[:_PLACES_KEPT].tolist()))
            detail = detail or _describe(case, sharding, devices, found, part, int(places[0]))
    if not wrong:
        return None
    which = f"output {output}, " if len(case.outputs) > 1 else ""
    detail = f"{which}{detail}; {len(wrong)} of {mesh.size} devices differ"
    return Outcome(
        "mismatch", detail, mismatch=Mismatch(output, wanted.array.shape, sharding, wrong)
    )


def _describe(
    case: Case, sharding: Sharding, devices: Ints, found: Sequence[Array], wanted: Value, place: int
) -> str:
    mesh = sharding.mesh or case.mesh
    where = (
        f"device {devices[0]} ({layout.describe_position(mesh, mesh.devices.index(devices[0]))})"
    )
    if len(devices) > 1:
        where = f"the sum over devices {list(devices)}"
    index = [int(i) for i in np.unravel_index(place, wanted.array.shape)]
    values = [widen(array).flat[place] for array in found]
    slack = wanted.spread.flat[place]
    return (
        f"{where}, index {index}: found {sum(values[1:], values[0])}, "
        f"wanted {widen(wanted.array).flat[place]}" + (f" within {slack:.3g}" if slack else "")
    )


def _spreads_data(case: Case, wanted: Sequence[Value]) -> bool:
    if not any(value.array.size for value in wanted):
        return False
    manual = any(
        isinstance(step.op, ops.ShardMap) and case.mesh.extent(step.op.axes) > 1
        for step in case.program.walk()
    )
    return manual or any(
        (sharding.mesh or case.mesh).extent(sharding.splitting + sharding.unreduced) > 1
        for sharding in case.shardings()
    )


def _judge_side(case: Case, wanted: Sequence[Value], seen: Observation) -> Outcome:
    if seen.failure:
        return seen.failure.outcome()
    require(seen.runs, "an observation has neither outputs nor a failure")
    for repeat, outputs in enumerate(seen.runs):
        for index, (value, buffers) in enumerate(zip(wanted, outputs, strict=True)):
            if outcome := _judge_output(case, index, value, buffers):
                again = "; the first run of the same executable was right" if repeat else ""
                return replace(outcome, detail=outcome.detail + again)
    if case.execution == "shardy_propagation" and (
        broken := propagation.broken_rule(case, seen.propagated)
    ):
        return Outcome("mismatch", broken)
    filled = [value for value in wanted if value.array.size]
    if filled and all(np.isinf(value.spread).all() for value in filled):
        return Outcome("inconclusive", NOTHING_JUDGED)
    return Outcome("pass")


def _communication(case: Case, witness: Witness) -> object:
    pattern = sorted((each.op, each.group_size) for each in witness.collectives)
    return pattern, witness.executables, case.mesh.devices


def _judge_law(case: Case, wanted: Sequence[Value], seen: Sequence[Observation]) -> Outcome:
    assert case.law
    left, right = (widen(value.array) for value in wanted)
    require(np.array_equal(left, right, equal_nan=True), f"{case.law.name} fails in the oracle")
    first, second = (observation.witness for observation in seen)
    if _communication(case, first) == _communication(case.law.other, second):
        return Outcome("inconclusive", COLLAPSED)
    if not first.collectives and not second.collectives:
        return Outcome("inconclusive", f"{COLLAPSED}: none")
    if case.law.witness and case.law.witness not in second.ops:
        return Outcome("inconclusive", f"{COLLAPSED}: there is no {case.law.witness}")
    return Outcome("pass")


def judge(
    case: Case, observations: Sequence[Observation], accuracy: Accuracy = STANDARD
) -> Outcome:
    """Takes an observation for each side of the case.

    Both sides of a law must equal one and the same exact value, and so each other.
    """
    # A measured tolerance from few samples can be too narrow by chance, so it can only acquit.
    for samples in (FEW_SAMPLES, MANY_SAMPLES):
        wanted = [expected_outputs(side, accuracy, samples) for side in case.sides]
        with np.errstate(all="ignore"):
            sides = list(map(_judge_side, case.sides, wanted, observations, strict=True))
        outcome = max(sides, key=lambda side: (side.failed, side.verdict != "pass"))
        if not (case.measured and outcome.mismatch):
            break
    if case.law and outcome.verdict == "pass":
        outcome = _judge_law(case, [values[-1] for values in wanted], observations)
    return replace(
        outcome,
        witnesses=tuple(observation.witness for observation in observations),
        sharded=any(map(_spreads_data, case.sides, wanted, strict=True)),
        note=observations[0].note,
    )
