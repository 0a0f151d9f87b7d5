"""An op or a collective that is missing from one of the lists fails here."""

import importlib
import pkgutil
from typing import get_args

from shardcheck.hlo import collectives
from shardcheck_oracles import coverage, ops


def test_every_op_that_is_defined_is_listed():
    defined = set()
    for found in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
        members = vars(importlib.import_module(found.name)).values()
        defined |= {each for each in members if isinstance(each, type) and issubclass(each, ops.Op)}
    families = {base for each in defined for base in each.__bases__}
    assert defined - families == set(get_args(ops.AnyOp))
    assert {each.__name__ for each in defined - families} <= set(ops.__all__)


def test_every_collective_is_counted_and_has_an_opcode():
    tags = {op.__struct_config__.tag for op in get_args(ops.AnyCollective)} - {"axis_index"}
    assert set(coverage.COLLECTIVES) == tags
    assert {opcode.replace("-", "_") for opcode in collectives.OPCODES} == tags
