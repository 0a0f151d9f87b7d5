"""Whether a target's wrong values are real: CPU devices run the module that the blamed pass made.

python benchmarks/audit.py RUN...: the simulator has no part in these verdicts.
"""

import os
import re
import sys
from pathlib import Path

import numpy as np
from tabulate import tabulate

from common import BackendOptions
from shardcheck.simulation import limits, machine
from shardcheck.storage import store
from shardcheck_oracles.judge import judge
from shardcheck_oracles.outcome import Observation


def on_cpu(case, text):
    import jax

    from shardcheck.child import parsers, runtime

    count = case.mesh.size
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:count]), ("devices",))
    module = parsers.as_stablehlo(plain(text, count))
    module = module.replace("num_partitions = 1 ", f"num_partitions = {count} ")
    whole = jax.NamedSharding(mesh, jax.P())
    arguments = [
        runtime.assemble(parts[0].shape, whole, [parts[i % len(parts)] for i in range(count)])
        for parts in machine.arguments(case)
    ]
    options = {"xla_disable_hlo_passes": "spmd-partitioner"}
    outputs = runtime.module_call(mesh, module, arguments, [], options)
    held = tuple(dict(zip(case.mesh.devices, each.values(), strict=True)) for each in outputs)
    return judge(case, [Observation((held,))]).verdict


def plain(text, count):
    """StableHLO cannot take the shardings of a partitioned module, nor groups that name a mesh."""
    from shardcheck.hlo.shardings import replica_groups

    def listed(match):
        groups = (",".join(map(str, group)) for group in replica_groups(match[0], count))
        return "{{" + "},{".join(groups) + "}}"

    text = re.sub(r", sharding=\{[^\n]*?\}(?=,|\n)", "", text)
    return re.sub(r"(?<=replica_groups=)mesh\[.*?\}", listed, text)


def audit(finding, environment):
    from shardcheck.child.compilers import TargetCompiler
    from shardcheck.child.imitation import Imitation

    case, name = finding.case, finding.outcome.compiler_pass
    recorded = Imitation(TargetCompiler(environment.target, each_pass=True))
    recorded.observe(case, environment)
    stages = [each for each in recorded.modules[0].stages if each.compiler_pass == name]
    verdict = "not run"
    for stage in stages:  # A pass may run several times.
        try:
            verdict = on_cpu(case, stage.text)
        except Exception as error:
            verdict = f"not run: {str(error)[:60]}"
        if verdict == "mismatch":
            break
    return verdict


def main(folders):
    os.environ.update(BackendOptions("cpu").process_environment(), TF_CPP_MIN_LOG_LEVEL="3")
    rows = []
    for report in map(store.read_run, map(Path, folders)):
        for number, finding in enumerate(report.findings, 1):
            if finding.outcome.compiler_pass and finding.builtin_cpu != "wrong":
                simple = limits.can_pack(finding.case)
                verdict = audit(finding, report.summary.environment) if simple else "not run"
                name = finding.outcome.compiler_pass
                rows.append([f"{report.folder}/{number}", finding.known or "new", name, verdict])
    print(tabulate(rows, ["finding", "known", "pass", "its output on CPU devices"]))


if __name__ == "__main__":
    main(sys.argv[1:])
