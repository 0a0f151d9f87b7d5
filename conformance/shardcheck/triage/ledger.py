"""What triage has found so far in a run, so that it need not explain a cause twice."""

import threading
from collections import Counter
from collections.abc import Iterable

from shardcheck.triage.catalogue.standing import Standings
from shardcheck_oracles.run import Finding


class Ledger:
    """Shared by a run's threads."""

    def __init__(self, earlier: Iterable[Finding] = ()) -> None:
        self.standings = Standings()
        self._smallest: dict[object, Finding] = {}
        self._cases: Counter[object] = Counter()
        self._lock = threading.Lock()
        for finding in earlier:
            self.add(finding)

    def add(self, finding: Finding) -> None:
        with self._lock:
            rival = self._smallest.setdefault(finding.likeness, finding)
            self._smallest[finding.likeness] = min(rival, finding, key=lambda each: len(each.ops))
            self._cases[finding.likeness] += len(finding.case_ids)

    def like(self, finding: Finding) -> Finding | None:
        return self._smallest.get(finding.likeness)

    def findings(self, least_cases: int = 0) -> list[Finding]:
        with self._lock:
            return [f for cause, f in self._smallest.items() if self._cases[cause] >= least_cases]
