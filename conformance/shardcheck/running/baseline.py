"""An earlier run, so that only what is worse than in it fails."""

from pathlib import Path

from msgspec.structs import replace

from shardcheck.storage import store
from shardcheck_oracles.outcome import Outcome, is_worse
from shardcheck_oracles.run import Change, Finding


def _cause(finding: Finding) -> object:
    return replace(finding, in_baseline=False).likeness


class Baseline:
    def __init__(self, folder: Path) -> None:
        _, results, findings = store.read_run_lazily(folder)
        self._verdicts = {result.id: result.verdict for result in results}
        self._cases: dict[object, set[str]] = {}
        for finding in findings:
            self._cases.setdefault(_cause(finding), set()).update(finding.case_ids)
        self._unexcused = {name for each in findings if each.is_new for name in each.case_ids}

    def change(self, case_id: str, outcome: Outcome) -> Change | None:
        if case_id not in self._verdicts:
            return None
        return "worse" if is_worse(self._verdicts[case_id], outcome.verdict) else "no worse"

    def has(self, case_id: str, finding: Finding) -> bool:
        """Whether this case failed so before. Of a case that is new, only the cause can tell."""
        if case_id not in self._verdicts:
            return _cause(finding) in self._cases
        # A new fault need not shrink to the same ops each time.
        was_new_too = case_id in self._unexcused and self._verdicts[case_id] == finding.verdict
        return was_new_too or case_id in self._cases.get(_cause(finding), ())
