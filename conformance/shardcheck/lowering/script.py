"""`repro.py`: a case's own source, the helpers that it calls, its data and its right answer."""

import ast
import inspect
from functools import cache
from importlib import resources

from shardcheck.lowering import short_script
from shardcheck.lowering.literals import array_source
from shardcheck.lowering.shardy import PROPAGATION_PASSES
from shardcheck.lowering.source import case_source, needs_x64
from shardcheck.platforms import gpus, kinds
from shardcheck_oracles import judge
from shardcheck_oracles.bounds import Value
from shardcheck_oracles.case import Case
from shardcheck_oracles.compiling import is_storable
from shardcheck_oracles.expected import expected_outputs
from shardcheck_oracles.infer import case_types, program_types
from shardcheck_oracles.run import Environment, Finding

_IMPORTS = {
    "checkify": "from jax.experimental import checkify",
    "AxisType": "from jax.sharding import AxisType",
    "NamedSharding": "from jax.sharding import NamedSharding",
}
_STANDARD_MODULES = ("base64", "faulthandler", "os", "re", "subprocess", "sys", "zlib")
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
            print(f"output {{output}}, devices {{devices}}: found", found, "wanted", right)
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


def _retried(finding: Finding) -> set[str] | None:
    """The ops that JAX refused on explicit axes. A worker that died could not say."""
    if finding.verdict in ("crash", "timeout") or not finding.outcome.witnesses:
        return None
    return {retry.op for witness in finding.outcome.witnesses for retry in witness.retries}


def _side_source(
    case: Case, wanted_values: list[Value], retried: set[str] | None, *, may_only_compile: bool
) -> str:
    inputs = "".join(f"    {array_source(given.content(case.mesh))},\n" for given in case.inputs)
    wanted = "".join(
        f"    ({output}, {devices}, {array_source(part.array)}, "
        f"{None if part.slack is None else array_source(part.slack)}),\n"
        for output, value in enumerate(wanted_values)
        for devices, part in judge.claims(case, output, value)
    )
    bitwise = _OTHER_BITS if judge.is_bitwise(case) else ""
    check = _CHECK.format(repeats=case.repeats, bitwise=bitwise)
    if may_only_compile:
        check = _RUN_OR_COMPILE + _CHECK.format(
            repeats=f"{case.repeats} if on_gpus else 0", bitwise=bitwise
        )
    return (
        f"{case_source(case, program_types(case), retried)}\n\ninputs = [\n{inputs}]\n"
        "# An output, the devices whose buffers add up to a value, that value, and its tolerance.\n"
        f"wanted = [\n{wanted}]\n{check}"
    )


def _body(finding: Finding, environment: Environment, *, may_only_compile: bool) -> str:
    given = tuple(each for each in environment.compiler_options if not is_storable(*each))
    sides, retried = finding.case.with_options(given).sides, _retried(finding)
    accuracy, detail = kinds.platform_of(environment).accuracy, finding.outcome.detail
    wanted = [expected_outputs(side, accuracy) for side in finding.case.sides]
    if short_script.fits(finding.case) and not may_only_compile:
        platform, with_type = "cpu" * environment.builtin_cpu, detail.startswith("wrong type")
        return short_script.source(sides[0], wanted[0], retried, platform, with_type=with_type)
    body = "\n".join(
        _side_source(*pair, retried, may_only_compile=may_only_compile)
        for pair in zip(sides, wanted, strict=True)
    )
    if finding.case.execution == "shardy_propagation" and ", and became " in detail:
        became = detail.rpartition(", and became ")[2]
        body += _RULE.format(detail=detail, symptom=became, passes=PROPAGATION_PASSES)
    return body


def _settings(finding: Finding, environment: Environment) -> list[str]:
    case = finding.case
    settings: dict[str, object] = {"jax_num_cpu_devices": case.devices_needed}
    if environment.builtin_cpu and not short_script.fits(case):
        settings["jax_platforms"] = "cpu"
    if needs_x64(case_types(case)):
        settings["jax_enable_x64"] = True
    if (case.partitioner or environment.partitioner) == "gspmd":
        settings["jax_use_shardy_partitioner"] = False
    lines = [f"jax.config.update({name!r}, {value!r})" for name, value in settings.items()]
    hangs = finding.verdict == "timeout"
    return lines + [f"faulthandler.dump_traceback_later({_SECONDS}, exit=True)"] * hangs


def repro_script(finding: Finding, environment: Environment) -> str:
    """It exits non-zero while the fault is there."""
    devices, gpu = finding.case.devices_needed, environment.target or environment.nearest_target
    in_compiler = environment.target or finding.stock_gpu == "wrong"
    may_only_compile = bool(gpu and in_compiler) and finding.verdict != "mismatch"
    body = _body(finding, environment, may_only_compile=may_only_compile)
    before_jax = _FINDING_GPUS.format(devices=devices) if gpu else ""
    if gpu and may_only_compile:
        config, topology = f'"""{gpus.TARGETS[gpu].config()}"""', gpus.topology(devices)
        body = _COMPILING_ALONE.format(config=config, topology=topology) + body
    elif gpu:
        before_jax += _NEEDING_GPUS.format(devices=devices, name=gpu)
    called = _called(ast.parse(body), set())
    helpers = [f"\n{ast.unparse(tree)}\n" for name, tree in _helpers().items() if name in called]
    code = "\n".join([*_settings(finding, environment), *helpers, body])
    used = {
        node.id
        for node in ast.walk(ast.parse(f"{before_jax}\n{code}"))
        if isinstance(node, ast.Name)
    }
    standard = ", ".join(name for name in _STANDARD_MODULES if name in used)
    head = [
        standard and f"import {standard}",
        before_jax,
        "import jax, numpy as np",
        "from jax import P, lax, numpy as jnp",
        *(line for name, line in _IMPORTS.items() if name in used),
    ]
    return "\n".join(filter(None, head)) + f"\n\n{code}"
