"""Judges unsharded cases by StableHLO's reference interpreter, which aborts on what it lacks."""

import json
import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from shardcheck.child import compat, execute
from shardcheck.lowering.source import needs_x64
from shardcheck.storage import formats
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.judge import judge
from shardcheck_oracles.outcome import Observation
from shardcheck_oracles.tensor import NUMPY

PLAIN = {"f32", "f64", "s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64", "bool", "c64"}


def lowered(case):
    """The inputs are constants, and the results are widened to types that NumPy can read back."""
    types = case_types(case)
    if (
        not {type_.dtype for type_ in types.values()} <= PLAIN
        or max(t.size for t in types.values()) > 300
    ):
        return None
    program = execute.load(case, types)["program"]
    inputs = [given.content(case.mesh) for given in case.inputs]

    def readable(x):
        parts = (
            [x.real, x.imag]
            if np.iscomplexobj(x)
            else [x.astype("int8" if x.dtype == bool else x.dtype)]
        )
        return jax.numpy.stack(parts, -1)

    with compat.embedding_constants(), jax.enable_x64(needs_x64(types)):
        return jax.jit(lambda: [readable(x) for x in program(*inputs)]).lower().as_text()


def verdict(case, text):
    with make_ir_context():
        results = [
            np.array(ir.DenseElementsAttr(x))
            for x in stablehlo.eval_module(ir.Module.parse(text), [])
        ]
    types = [case_types(case)[value] for value in case.program.returns]
    arrays = [
        (x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]).astype(NUMPY[type_.dtype])
        for x, type_ in zip(results, types, strict=True)
    ]
    return judge(case, [Observation((tuple({0: np.asarray(x)} for x in arrays),))]).verdict


def in_a_child(case, text):
    reader, writer = os.pipe()
    if os.fork() == 0:
        try:
            signal.alarm(3)
            os.write(writer, verdict(case, text).encode())
        finally:
            os._exit(0)
    os.close(writer)
    os.wait()
    with os.fdopen(reader) as answer:
        return answer.read() or "unsupported"


if __name__ == "__main__":
    # This process forks, so it must not be the one that starts a backend to lower the cases.
    listed = json.loads(Path(sys.argv[1]).read_text())
    print(json.dumps([(n, in_a_child(formats.parse_case(c, n), text)) for n, c, text in listed]))
