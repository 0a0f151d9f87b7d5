"""The versioned lists of stored cases that ship in the package."""

import gzip
import hashlib
from importlib import resources
from typing import NamedTuple

import msgspec

from shardcheck.errors import UsageError
from shardcheck_oracles.case import Case

LATEST = 1
TIERS = (2, 4, 8)


class MustPass(NamedTuple):
    sha256: str
    cases: list[Case]

    def for_tier(self, tier: int) -> list[Case]:
        return [case for case in self.cases if case.devices_needed <= tier]


def file_name(version: int) -> str:
    return f"mustpass-{version}.jsonl.gz"


def load(version: int = LATEST) -> MustPass:
    source = resources.files(__package__).joinpath(file_name(version))
    if not source.is_file():
        raise UsageError(f"this shardcheck has no must-pass list {version}: upgrade it")
    text = gzip.decompress(source.read_bytes())
    return MustPass(hashlib.sha256(text).hexdigest(), msgspec.json.Decoder(Case).decode_lines(text))


def tier_for(devices: int) -> int:
    """With one device, the lowest tier's cases are folded onto it."""
    return max(tier for tier in TIERS if tier <= max(devices, TIERS[0]))
