"""Tells the order of a sort from what its comparator answers."""

import itertools
from collections.abc import Sequence

import numpy as np

from shardcheck.hlo.text import UnreadableError
from shardcheck_oracles.bounds import Value
from shardcheck_oracles.evaluate import Lockstep
from shardcheck_oracles.mesh import Mesh
from shardcheck_oracles.program import Program
from shardcheck_oracles.tensor import NUMPY, TensorType, widen

_PROBES = (-2, 0, 1, 3)
_MOST_KEYS = 3


def order_of(comparator: Program, types: Sequence[TensorType]) -> tuple[int, bool]:
    """How many of the first operands are keys, and whether it sorts them in descending order."""
    varied = min(len(types), _MOST_KEYS + 1)
    rows = np.array(list(itertools.product(_PROBES, repeat=varied)))
    columns = [rows[:, min(n, varied - 1)].astype(NUMPY[t.dtype]) for n, t in enumerate(types)]
    sides = [[Value(side)] for x in columns for side in np.broadcast_arrays(x[:, None], x[None])]
    with np.errstate(all="ignore"):
        ((answers,),) = Lockstep(Mesh.over([]), bounded=False).run(comparator, sides)
    less, tied = np.zeros((len(rows),) * 2, bool), np.ones((len(rows),) * 2, bool)
    for keys, column in enumerate(map(widen, columns[:_MOST_KEYS]), 1):
        less |= tied & (column[:, None] < column)
        tied &= column[:, None] == column
        for is_descending, wanted in ((False, less), (True, less.T)):
            if np.array_equal(answers.array, wanted):
                return keys, is_descending
    raise UnreadableError("a sort that is not by its first operands, up or down")
