"""`repro.py`: a case's own source, the helpers that it calls, its data and its right answer."""

import ast
from functools import cache
from importlib import resources

from shardcheck.lowering.literals import array_source
from shardcheck.lowering.shardy import PROPAGATION_PASSES
from shardcheck.lowering.source import case_source, needs_x64
from shardcheck_oracles import judge
from shardcheck_oracles.case import Case
from shardcheck_oracles.evaluate import expected_outputs
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.run import Environment, Finding

_HEAD = '''"""Exits non-zero while this fault is there, and 0 once it is gone."""

import faulthandler
{standard_imports}
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "{devices}")
os.environ.setdefault("JAX_PLATFORMS", {platform!r})
faulthandler.dump_traceback_later({seconds}, exit=True)  # A hang fails too.

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
'''
_CHECK = """
for _ in range({repeats}):
    outputs = run(inputs, [])
    for output, devices, value, slack in wanted:
        parts = [outputs[output][device] for device in devices]
        assert all(p.shape == value.shape and p.dtype == value.dtype for p in parts), parts
        wide = complex if np.iscomplexobj(value) else object if value.dtype.kind in "iu" else float
        found, right = (np.asarray(x, wide) for x in (sum(p.astype(wide) for p in parts), value))
        with np.errstate(invalid="ignore"):
            close = (abs(found - right) <= slack) | (slack == np.inf)
        fine = (found == right) | ((found != found) & (right != right)) | close
        if not np.all(fine){bitwise}:
            print(f"output {{output}} on devices {{devices}} is", found, "not", right, sep="\\n")
            sys.exit(1)
"""
_OTHER_BITS = " or parts[0][value == value].tobytes() != value[value == value].tobytes()"
_RULE = r"""
# Shardy's propagation breaks one of its rules here: {detail!r}
if {symptom!r} in re.sub(r"(, )?\?|(?<=}})p\d+", "", shardy_passes(module, {passes!r})):
    sys.exit("propagation gives the same sharding as before")
"""
_SECONDS = 120


@cache
def _helpers() -> dict[str, ast.FunctionDef]:
    found = {}
    for name in ("compat.py", "runtime.py"):
        source = resources.files("shardcheck").joinpath("backend", name).read_text("utf-8")
        for function in ast.parse(source).body:
            if isinstance(function, ast.FunctionDef):
                function.returns = None
                for argument in function.args.args:
                    argument.annotation = None
                found[function.name] = function
    return found


def _called(tree: ast.AST, found: set[str]) -> set[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in _helpers() and node.id not in found:
            found.add(node.id)
            _called(_helpers()[node.id], found)
    return found


def _side_source(case: Case) -> str:
    inputs = "".join(f"    {array_source(given.content(case.mesh))},\n" for given in case.inputs)
    wanted = "".join(
        f"    ({output}, {devices}, {array_source(part.array)}, "
        f"{0 if part.slack is None else array_source(part.slack)}),\n"
        for output, value in enumerate(expected_outputs(case))
        for devices, part in judge.claims(case, output, value)
    )
    bitwise = _OTHER_BITS * judge.is_bitwise(case)
    return (
        f"{case_source(case, case_types(case))}\n\ninputs = [\n{inputs}]\n"
        "# An output, the devices whose buffers add up to a value, that value, and its tolerance.\n"
        f"wanted = [\n{wanted}]\n{_CHECK.format(repeats=case.repeats, bitwise=bitwise)}"
    )


def repro_script(finding: Finding, environment: Environment) -> str:
    case = finding.case
    body = "\n".join(map(_side_source, case.sides))
    if case.execution == "shardy_propagation" and ", and became " in finding.outcome.detail:
        became = finding.outcome.detail.rpartition(", and became ")[2]
        body += _RULE.format(
            detail=finding.outcome.detail, symptom=became, passes=PROPAGATION_PASSES
        )
    called = _called(ast.parse(body), set())
    helpers = [ast.unparse(tree) for name, tree in _helpers().items() if name in called]
    settings = []
    if needs_x64(case_types(case)):
        settings.append('jax.config.update("jax_enable_x64", True)\n')
    if (case.partitioner or environment.partitioner) == "gspmd":
        settings.append('jax.config.update("jax_use_shardy_partitioner", False)\n')
    code = "\n\n\n".join([*helpers, body])
    modules = [m for m in ("base64", "os", "re", "sys", "zlib") if m == "os" or f"{m}." in code]
    head = _HEAD.format(
        standard_imports="".join(f"import {module}\n" for module in modules),
        devices=case.devices_needed,
        platform="cpu" if environment.builtin_cpu else "",
        seconds=_SECONDS,
    )
    return f"{head}\n{''.join(settings)}\n{code}print('right')\n"
