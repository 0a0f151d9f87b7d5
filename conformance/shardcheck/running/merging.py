"""Joins the parts of one run, as CI jobs or xdist workers make them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import asdict, replace

from shardcheck.errors import UsageError
from shardcheck.running import verdict
from shardcheck.storage import store
from shardcheck_oracles.run import Plan, Summary
from shardcheck_reports.report import Report


def _require_alike(summaries: Mapping[Path, Summary]) -> None:
    def traits(summary: Summary) -> dict[str, object]:
        own = {"command": summary.command, "seed": summary.seed, "strict": summary.strict}
        return asdict(summary.environment) | own | {"waivers": summary.waivers}

    (first, wanted), *others = ((part, traits(each)) for part, each in summaries.items())
    for part, found in others:
        for key in (key for key in wanted if found[key] != wanted[key]):
            raise UsageError(
                f"{part} is no part of the same run as {first}: "
                f"its {key} is {found[key]}, and not {wanted[key]}"
            )


def _require_distinct(parts: Sequence[Path]) -> None:
    seen: dict[frozenset[str], Path] = {}
    for part in parts:
        ids = frozenset(result.id for result in store.read_results(part))
        if ids and ids in seen:
            raise UsageError(f"{part} has the same cases as {seen[ids]}; give each part once")
        seen[ids] = part


def _joined_plan(plans: Mapping[Path, Plan]) -> Plan:
    """Jobs may divide a run by suites, by `--shard`, or by both."""
    shards: dict[tuple[tuple[str, ...], int | None, int], dict[int, Path]] = {}
    owners: dict[str, tuple[object, Path]] = {}
    for part, plan in plans.items():
        (index, count), suites = plan.part, tuple(plan.cases)
        whole = (suites, plan.whole, count)
        for suite in suites:
            other_whole, other = owners.setdefault(suite, (whole, part))
            if other_whole != whole:
                raise UsageError(f"{part} and {other} divide the suite {suite} in different ways")
        if suites and (twin := shards.setdefault(whole, {}).setdefault(index, part)) != part:
            raise UsageError(f"{part} and {twin} are both part {index} of {count}")
    missing = [
        f"part {index} of {count} is missing"
        for (_, _, count), present in shards.items()
        for index in range(1, count + 1)
        if index not in present
    ]
    cases = sum((Counter(plan.cases) for plan in plans.values()), Counter[str]())
    gaps = dict.fromkeys([*(gap for plan in plans.values() for gap in plan.gaps), *missing])
    level = next((plan.level for plan in plans.values() if plan.level), None)
    return Plan(dict(cases), level=level, gaps=tuple(gaps))


def _merged(summaries: Mapping[Path, Summary], into: Path, plan: Plan | None) -> store.RunWriter:
    listed = list(summaries.values())
    summary = replace(
        listed[0],
        plan=plan,
        seconds=max(each.seconds for each in listed),
        drifted=sum(each.drifted for each in listed),
        screened=sum(each.screened for each in listed),
        traced=sum(each.traced for each in listed),
        screened_passes=sum((Counter(each.screened_passes) for each in listed), Counter()),
        notes=list(dict.fromkeys(note for each in listed for note in each.notes)),
    )
    writer = store.RunWriter(into, summary)
    for part in summaries:
        writer.add_all_of(part)
    return writer


def merge_jobs(parts: Sequence[Path], into: Path) -> Report:
    summaries = {part: store.read_summary(part) for part in parts}
    _require_alike(summaries)
    _require_distinct(parts)
    plan = _joined_plan({part: each.plan or Plan() for part, each in summaries.items()})
    complete = all(each.complete for each in summaries.values())
    return verdict.conclude(_merged(summaries, into, plan), complete=complete)


def merge_workers(parts: Sequence[Path], into: Path, *, complete: bool) -> Report:
    """Each of pytest's workers has the whole plan, and does the items that it is dealt."""
    summaries = {part: store.read_summary(part) for part in parts}
    writer = _merged(summaries, into, summaries[parts[0]].plan)
    return verdict.conclude(
        writer, complete=complete and all(s.complete for s in summaries.values())
    )
