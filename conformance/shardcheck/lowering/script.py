"""`repro.py`: a case's own source, the helpers that it calls, its data and its right answer."""

import ast
import inspect
from functools import cache
from importlib import resources

from shardcheck.lowering.literals import array_source
from shardcheck.lowering.shardy import PROPAGATION_PASSES
from shardcheck.lowering.source import case_source, needs_x64
from shardcheck.platforms import gpus, kinds
from shardcheck_oracles import judge
from shardcheck_oracles.case import Case
from shardcheck_oracles.compiling import is_storable
from shardcheck_oracles.expected import expected_outputs
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.run import Environment, Finding

_HEAD = '''"""Exits non-zero while this fault is there, and 0 once it is gone."""

import faulthandler
{standard_imports}
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "{devices}")
{platform}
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
            wrong = differs(found, right, slack)
        if np.any(wrong){bitwise}:
            print(f"output {{output}} on devices {{devices}} is", found, "not", right, sep="\\n")
            sys.exit(1)
"""
_FINDING_GPUS = """counting = [sys.executable, "-c", "import jax; print(len(jax.devices('cuda')))"]
found = subprocess.run(counting, capture_output=True, text=True).stdout.split()
on_gpus = bool(found) and int(found[-1]) >= {devices}
os.environ["JAX_PLATFORMS"] = "cuda" if on_gpus else "cpu\""""
_NEEDING_GPUS = """
if not on_gpus:
    print("This shows only when it runs, which needs {devices} NVIDIA GPUs. It was seen on {name}.")
    sys.exit(2)"""
_COMPILING_ALONE = """if not on_gpus:  # The compiler fails without them too.
    gpus = absent_gpus({config}, {topology!r})
    jit_call = lambda *args, **more: compile_jit(gpus, *args, **more)
    module_call = lambda *args: compile_text(gpus, *args)

"""
_RUN_OR_COMPILE = """
if not on_gpus:
    run(inputs, [])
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
    found: dict[str, ast.FunctionDef] = {}
    child = resources.files("shardcheck") / "child"
    sources = [
        (child / name).read_text("utf-8") for name in ("compat.py", "runtime.py", "absent.py")
    ]
    for source in (*sources, inspect.getsource(judge.differs)):
        tree = ast.parse(source)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                node.returns = None
            elif isinstance(node, ast.arg):
                node.annotation = None
        found |= {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    return found


def _called(tree: ast.AST, found: set[str]) -> set[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in _helpers() and node.id not in found:
            found.add(node.id)
            _called(_helpers()[node.id], found)
    return found


def _side_source(case: Case, environment: Environment, *, may_only_compile: bool) -> str:
    inputs = "".join(f"    {array_source(given.content(case.mesh))},\n" for given in case.inputs)
    wanted = "".join(
        f"    ({output}, {devices}, {array_source(part.array)}, "
        f"{None if part.slack is None else array_source(part.slack)}),\n"
        for output, value in enumerate(
            expected_outputs(case, kinds.platform_of(environment).accuracy)
        )
        for devices, part in judge.claims(case, output, value)
    )
    bitwise = _OTHER_BITS if judge.is_bitwise(case) else ""
    check = _CHECK.format(repeats=case.repeats, bitwise=bitwise)
    if may_only_compile:
        check = _RUN_OR_COMPILE + _CHECK.format(
            repeats=f"{case.repeats} if on_gpus else 0", bitwise=bitwise
        )
    given = tuple(each for each in environment.compiler_options if not is_storable(*each))
    return (
        f"{case_source(case.with_options(given), case_types(case))}\n\ninputs = [\n{inputs}]\n"
        "# An output, the devices whose buffers add up to a value, that value, and its tolerance.\n"
        f"wanted = [\n{wanted}]\n{check}"
    )


def repro_script(finding: Finding, environment: Environment) -> str:
    case = finding.case
    gpu = environment.target or environment.nearest_target
    in_compiler = environment.target or finding.stock_gpu == "wrong"
    may_only_compile = bool(gpu and in_compiler) and finding.verdict != "mismatch"
    body = "\n".join(
        _side_source(side, environment, may_only_compile=may_only_compile) for side in case.sides
    )
    platform = (
        f'os.environ.setdefault("JAX_PLATFORMS", {"cpu" if environment.builtin_cpu else ""!r})'
    )
    if gpu:
        platform = _FINDING_GPUS.format(devices=case.devices_needed)
    if gpu and may_only_compile:
        config, topology = f'"""{gpus.TARGETS[gpu].config()}"""', gpus.topology(case.devices_needed)
        body = _COMPILING_ALONE.format(config=config, topology=topology) + body
    elif gpu:
        platform += _NEEDING_GPUS.format(devices=case.devices_needed, name=gpu)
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
    modules = [
        m for m in ("base64", "os", "re", "subprocess", "sys", "zlib") if f"{m}." in platform + code
    ]
    head = _HEAD.format(
        standard_imports="".join(f"import {module}\n" for module in modules),
        devices=case.devices_needed,
        platform=platform,
        seconds=_SECONDS,
    )
    return f"{head}\n{''.join(settings)}\n{code}print('right')\n"
