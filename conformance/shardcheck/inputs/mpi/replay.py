"""Each distinct step of a trace as a `shard_map` with a device for each rank."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial

import numpy as np

from shardcheck.errors import HarnessError, UsageError
from shardcheck.inputs.mpi import semantics, steps
from shardcheck.inputs.mpi.semantics import COLLECTING, PERSONAL
from shardcheck.inputs.mpi.steps import REDUCTIONS, Counts, Exchange
from shardcheck.inputs.mpi.trace import Trace
from shardcheck.inputs.workload import Context, Workload
from shardcheck_generators import basics
from shardcheck_generators.builder import Builder, Draft, Node
from shardcheck_generators.choices import Choices
from shardcheck_generators.steps.regions import ManualBuilder
from shardcheck_generators.target import Target
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.data import Data, Stored
from shardcheck_oracles.expected import expected_outputs
from shardcheck_oracles.mesh import Axis, Mesh, Sharding
from shardcheck_oracles.tensor import Array, DType, TensorType

_RANK = ("rank",)
_BYTES_PER_ELEMENT = 1 << 10
"""Of the budget. The oracle and the workers hold each element many times, widened."""
_EMULATED = {
    "bcast": "a sum in which only the root takes part",
    "reduce": "an all-reduce",
    "gather": "an all-gather",
    "gatherv": "an all-gather",
    "scatter": "an all-to-all",
    "scatterv": "an all-to-all",
    "scan": "an all-gather and a local sum",
    "exscan": "an all-gather and a local sum",
    "barrier": "an all-reduce of one element",
}


class _Replay:
    def __init__(self, action: str, counts: Array, dtype: DType) -> None:
        self.action, self.counts, self.dtype, self.ranks = action, counts, dtype, len(counts)
        mesh = Mesh.over([Axis(*_RANK, self.ranks)])
        self.outer = Builder(Draft(Choices(random.Random(0).randrange), Target(), mesh, 0))
        self.b = ManualBuilder(self.outer, _RANK)
        self.width = max(int(counts.max()), 1)

    def _given(self, type_: TensorType, data: Data) -> Node:
        split = Sharding.replicated(type_.rank).with_dim(0, _RANK)
        return self.b.enter(self.outer.fresh(type_, data, split), split)

    def _table(self, rows: Array) -> Node:
        """Each rank gets its own row."""
        flat = rows.astype(np.int32).reshape(-1)
        return self._given(TensorType("s32", flat.shape), Stored.of(flat))

    def _masked(self, x: Node, lengths: Array) -> Node:
        b = self.b
        limit = b.add(ops.BroadcastInDim(x.shape, (0,)), self._table(lengths))
        within = b.add(ops.Compare("lt"), b.add(ops.Iota(x.type.typed("s32"), 1)), limit)
        return b.add(ops.Select(), within, x, b.constant(self.dtype, 0, x.shape))

    def _one_row(self, x: Node) -> Node:
        return self.b.add(ops.Reshape((1, self.width)), self.b.add(ops.Reduce(("add",), (0,)), x))

    def _ragged(self, x: Node) -> Node:
        """The backend moves only the elements that count."""
        b, width, peers = self.b, self.width, np.arange(self.ranks)
        starts = np.tile(peers * width * (self.action in PERSONAL), (self.ranks, 1))
        landing = np.tile(peers[:, None] * width * (self.action in COLLECTING), self.ranks)
        rows = self.ranks if self.action in COLLECTING else 1
        plan = map(self._table, (starts, self.counts, landing, self.counts.T))
        flat, empty = (
            b.add(ops.Reshape((x.type.size,)), x),
            b.constant(self.dtype, 0, (rows * width,)),
        )
        return b.add(
            ops.Reshape((rows, width)), b.add(ops.RaggedAllToAll(_RANK, None), flat, empty, *plan)
        )

    def _padded(self, x: Node, root: int, has_broadcast: bool) -> Node:
        b, action, arriving = self.b, self.action, self.counts.T
        if action == "bcast" and has_broadcast:
            x = b.add(ops.CollectiveBroadcast(_RANK, None, root), x)
        elif action == "send":
            pairs = tuple((int(i), int(j)) for i, j in np.argwhere(self.counts))
            x = b.add(ops.CollectivePermute(_RANK, None, pairs), x) if pairs else x
        elif action == "reducescatter":
            x = b.add(ops.ReduceScatter(_RANK, None, 0, tiled=True), x)
        elif action in ("bcast", "reduce", "allreduce", "barrier"):
            x = b.add(ops.AllReduce(_RANK, None, "add"), self._masked(x, self.counts.max(1)))
        else:
            everyone = ops.AllGather(_RANK, None, 0, tiled=True)
            op = ops.AllToAll(_RANK, None, 0, 0, tiled=True) if action in PERSONAL else everyone
            x = self._masked(b.add(op, x), arriving)
            return x if action in COLLECTING else self._one_row(x)
        return self._masked(x, arriving.max(1))

    def case(self, root: int, *, ragged: bool, has_broadcast: bool) -> Case:
        rows = self.ranks if self.action in PERSONAL else 1
        type_ = TensorType(self.dtype, (self.ranks * rows, self.width))
        terms = self.ranks if self.action in REDUCTIONS else 1
        data = basics.data(0, self.dtype, min(type_.traits.capacity, 2**50) / terms)
        x = self._given(type_, data)
        x = self._ragged(x) if ragged else self._padded(x, root, has_broadcast)
        split = Sharding((_RANK, ()))
        self.b.varies_enough = False
        case = self.outer.case("trace", self.action, self.b.close([(x, split)]), lambda _: split)
        wanted = semantics.delivered(
            self.action, self.counts, data.array(type_).reshape(self.ranks, rows, -1)
        )
        if not np.array_equal(expected_outputs(case)[0].array, wanted.reshape(-1, self.width)):
            raise HarnessError(f"the replay of {self.action} does not mean what MPI's does")
        return case


def step_case(
    step: Exchange, counts: Array, *, ragged: bool = False, has_broadcast: bool = False
) -> Case:
    return _Replay(step.action, counts, step.dtype).case(
        step.root % len(counts), ragged=ragged, has_broadcast=has_broadcast
    )


def _supports(context: Context, action: str, **native: bool) -> bool:
    counts = np.ones((2, 2), int) * ([[1], [0]] if action == "bcast" else 1)
    probe = step_case(Exchange(action, Counts(), "s32"), counts, **native)
    return context.checker.judged(probe).verdict in ("pass", "mismatch")


def _cases(exchanges: list[Exchange], ranks: int, context: Context) -> Iterator[Case]:
    has_ragged = _supports(context, "alltoallv", ragged=True)
    has_broadcast = _supports(context, "bcast", has_broadcast=True)
    kept = min(ranks, context.devices)
    context.note(f"{ranks} ranks take {len(exchanges)} distinct communication steps.")
    if kept < ranks:
        context.note(f"Folded: only {kept} ranks are replayed, for want of devices.")
    remarks: dict[str, Counter[str]] = defaultdict(Counter)
    for step in exchanges:
        # The root is kept, at a place that the folded mesh has.
        members = np.roll((step.root + np.arange(kept)) % ranks, step.root % kept)
        counts = step.counts.among(members)
        rows = kept if step.action in PERSONAL + COLLECTING + ("scan", "exscan") else 1
        divisor = -(-kept * rows * int(counts.max()) * _BYTES_PER_ELEMENT // context.memory) or 1
        uneven = step.action.endswith("v") or step.action == "reducescatter"
        ragged = has_ragged and step.action.endswith("v")
        native = ragged or (has_broadcast and step.action == "bcast")
        told = {
            "Scaled: counts are divided to fit the memory budget": divisor > 1,
            "Padded: uneven counts are padded to the longest": uneven and not ragged,
            f"Emulated: as {_EMULATED.get(step.action)}": step.action in _EMULATED and not native,
            f"Inferred: {step.guess}": bool(step.guess),
        }
        for remark in filter(told.get, told):
            remarks[remark][step.action] += 1
        yield step_case(step, -(-counts // divisor), ragged=ragged, has_broadcast=has_broadcast)
    for remark, actions in sorted(remarks.items()):
        listed = ", ".join(f"{count} {action}" for action, count in actions.items())
        context.note(f"{remark} ({listed}).")
    context.note(
        "A trace records neither data nor operators: data is generated, and reductions add."
    )


def workload(trace: Trace) -> Workload:
    exchanges = steps.exchanges(trace)
    if not exchanges:
        raise UsageError("the trace has no communication")
    return Workload(trace.ranks, partial(_cases, exchanges, trace.ranks))
