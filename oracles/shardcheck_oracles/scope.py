"""What a run can span. The command line reads this before it imports NumPy."""

from typing import Literal, get_args

MAX_DEVICES = 4096
LONGEST_SECONDS = 30_000_000
"""About a year."""

Suite = Literal[
    "placement", "identities", "collectives", "programs", "transforms", "propagation", "training"
]
SUITES: tuple[Suite, ...] = get_args(Suite)

DEFAULT_CASES = 750
"""Of a run. It then takes two to three minutes on two cores."""
