"""Eight faults of JAX and XLA, with their right answers written out."""

from shardcheck_oracles import ops
from shardcheck_oracles.program import Program, Step
from support import case_of, given, mapped, mesh, scalar, spec

WHOLE, SPLIT, WHOLE_2D = spec(""), spec("x"), spec("", "")


def rotation(first, cut):
    tail, head = ops.Pad(((-cut, 0, 0),)), ops.Pad(((0, cut - 4, 0),))
    return [
        Step((first,), tail, (0, 1)),
        Step((first + 1,), head, (0, 1)),
        Step((first + 2,), ops.Concatenate(0), (first, first + 1)),
    ]


def embedding_gradient():
    rows = ops.Library("jnp.take", (("axis", 0),))
    body = [
        Step((6,), ops.Reshard(), (4,), (spec("t", "", reduced=("d",)),)),
        Step((7,), rows, (6, 5), (spec("d", "t", ""),)),
    ]
    inputs = [
        given([[[1], [1]], [[1], [1]]], spec("d", "t", ""), "f32"),
        given([[1]] * 4, spec("t", ""), "f32"),
        given([[0, 1], [1, 3]], spec("d", "t")),
    ]
    step = Step((3,), ops.Grad(0), (0, 1, 2), regions=(Program((4, 5), tuple(body), (7,)),))
    return case_of(mesh("explicit", d=2, t=2), inputs, [step], spec("t", ""))


FAULTS = {
    "strided-slice-wrong-start": (
        case_of(
            mesh(x=3),
            [given([1, 2, 3], WHOLE)],
            [Step((1,), ops.Slice((2,), (3,), (3,)), (0,), (SPLIT,))],
            WHOLE,
        ),
        [3],
    ),
    "interior-pad-misplaced": (
        case_of(
            mesh(x=8),
            [given([[5, 6]], WHOLE_2D)],
            [
                scalar(1, 7),
                Step((2,), ops.Pad(((0, 0, 0), (5, 0, 1))), (0, 1), (spec("", "x"),)),
                Step((3,), ops.Sort(0), (2,)),
            ],
            WHOLE_2D,
        ),
        [[7, 7, 7, 7, 7, 5, 7, 6]],
    ),
    "dynamic-slice-not-clamped": (
        case_of(
            mesh(x=2),
            [given(range(1, 13), SPLIT), given(10, spec())],
            [Step((2,), ops.DynamicSlice((8,), True), (0, 1))],
            SPLIT,
        ),
        list(range(5, 13)),
    ),
    "rotation-reshapes-shared-value": (
        case_of(
            mesh(x=4),
            [given([1, 2, 3, 4], SPLIT)],
            [scalar(1, 0), *rotation(2, 3), *rotation(5, 1), Step((8,), ops.Binary("add"), (4, 7))],
            SPLIT,
        ),
        [6, 4, 6, 4],
    ),
    "all-to-all-negative-axis": (
        mapped(
            ops.AllToAll(("x",), None, -1, -2, True),
            mesh(x=2),
            given([[1, 2], [3, 4]], spec("x", "")),
        ),
        [[1], [3], [2], [4]],
    ),
    "unreduced-scatter-sliced-early": (embedding_gradient(), [[1], [2], [0], [1]]),
    "unreduced-keeps-whole-value": (
        case_of(
            mesh("explicit", x=2),
            [given([1, 2, 3, 4], SPLIT, "f32")],
            [
                Step((1,), ops.Reshard(), (0,), (spec("", unreduced=("x",)),)),
                Step((2,), ops.Reshard(), (1,), (WHOLE,)),
            ],
            WHOLE,
        ),
        [1, 2, 3, 4],
    ),
    "partly-manual-narrow-all-reduce": (
        mapped(
            ops.AllReduce(("x",), None, "add"),
            mesh(x=2, y=2),
            given([1, 2], SPLIT, "bf16"),
            WHOLE,
            ("x",),
            True,
        ),
        [3],
    ),
}


STRIDED_SLICE = FAULTS["strided-slice-wrong-start"][0]
