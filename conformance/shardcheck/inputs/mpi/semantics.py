"""What MPI says that each rank gets, in NumPy.

A rank's buffer has a row for each peer, padded with zeros to the longest count. Where one buffer
goes to every peer, or a rank gets one sum, there is a single row.
"""

import numpy as np

from shardcheck.inputs.mpi.steps import REDUCTIONS
from shardcheck_oracles.tensor import Array, narrow, widen

PERSONAL = ("alltoall", "alltoallv", "scatter", "scatterv", "reducescatter")
"""These send each peer its own data."""
COLLECTING = ("alltoall", "alltoallv", "gather", "gatherv", "allgather", "allgatherv")
"""These keep each peer's data apart."""


def delivered(action: str, counts: Array, sent: Array) -> Array:
    """`sent` and the result are indexed by rank, row and element."""
    ranks, _, width = sent.shape
    result = np.zeros((ranks, ranks if action in COLLECTING else 1, width), widen(sent[:0]).dtype)
    for source, target in np.argwhere(counts):
        count = counts[source, target]
        message = sent[source, target if action in PERSONAL else 0, :count]
        into = result[target, source if action in COLLECTING else 0, :count]
        into[:] = into + message if action in REDUCTIONS else message
    return narrow(result, sent.dtype)
