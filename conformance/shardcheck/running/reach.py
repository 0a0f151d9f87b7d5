"""Which of JAX's primitives, and which of the partitioner's handlers, a run's cases reached."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

from shardcheck.backends.checker import Checker
from shardcheck.backends.worker import WorkerLostError
from shardcheck.hlo import attributes
from shardcheck.protocol import calls
from shardcheck.triage.catalogue.nodes import Node, nodes
from shardcheck_oracles.case import Case

HANDLERS = (
    "all-reduce", "bitcast-convert", "broadcast", "call", "cholesky", "collective-permute",
    "concatenate", "conditional", "constant", "convolution", "custom-call", "dot", "dynamic-slice",
    "dynamic-update-slice", "elementwise", "fft", "gather", "get-tuple-element", "infeed", "iota",
    "opt-barrier", "outfeed", "pad", "parameter", "partition-id", "ragged-dot", "reduce",
    "reduce-window", "reshape", "reverse", "rng", "rng-get-and-update-state", "scan", "scatter",
    "select-and-scatter", "shuffle", "slice", "sort", "transpose", "triangular-solve", "tuple",
    "while",
)  # fmt: skip
"""Of XLA's `SpmdPartitioningVisitor`, by opcode, as the symbols of jaxlib 0.12.2 have them."""


class Reach(NamedTuple):
    primitives: set[str]
    handlers: set[str]


def _handler(node: Node) -> str:
    is_elementwise = node.opcode not in HANDLERS and attributes.is_elementwise(node.opcode)
    return "elementwise" if is_elementwise else node.opcode


def reached(cases: Iterable[Case], checker: Checker) -> Reach:
    """A handler counts once it has had an instruction with a split operand or result."""
    found = Reach(set(), set())
    for case in cases:
        with contextlib.suppress(WorkerLostError):
            found.primitives.update(checker.call(calls.primitives(case, checker.environment)))
        for text in checker.partitioner_inputs(case):
            split = (n for n in nodes(text) if n.is_split or any(x.is_split for x in n.operands))
            found.handlers.update(map(_handler, split))
    return found
