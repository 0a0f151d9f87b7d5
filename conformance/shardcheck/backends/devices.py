"""Exclusive use of accelerators, among xdist workers and among whole runs."""

import fcntl
import hashlib
import os
import re
import sys
from pathlib import Path
from typing import IO

from shardcheck.platforms.options import BackendOptions
from shardcheck.platforms.plugins import has_accelerator_plugin

_FOLDER = Path("/tmp")
"""Not the folder that TMPDIR names, since tox and CI runners give each job its own."""
_PICKS_DEVICES = re.compile(r"(?!NVIDIA_)\w+_VISIBLE_(DEVICES|CHIPS|CORES)|ZE_AFFINITY_MASK")
"""NVIDIA_VISIBLE_DEVICES is for the container, within which devices are numbered anew."""


def may_be_exclusive(options: BackendOptions) -> bool:
    """Answers without starting a backend, which on a busy accelerator would fail."""
    if options.target:
        return False
    if options.exclusive is not None:
        return options.exclusive
    platform = options.platform or os.environ.get("JAX_PLATFORMS")
    if options.plugin or platform:
        return bool(options.plugin) or platform != "cpu"
    return has_accelerator_plugin()


def _picked_devices(options: BackendOptions) -> set[str]:
    """Names for the devices that a worker is confined to. With none, it may use any."""
    variables = options.process_environment()
    lists = {
        text.replace(" ", "") for name, text in variables.items() if _PICKS_DEVICES.fullmatch(name)
    }
    if len(lists) == 1 and re.fullmatch(r"\d+(,\d+)*", listed := lists.pop()):
        return set(listed.split(","))
    # A profile promises that its groups have no device in common.
    return {repr(sorted(options.device_group.items()))} if options.device_group else set()


class DeviceLock:
    """Two holders exclude each other unless they are known to have no device in common."""

    def __init__(self, options: BackendOptions) -> None:
        self._devices = sorted(_picked_devices(options))
        self._held: list[IO[bytes]] = []
        self._told = False

    def _take(self, name: str, kind: int) -> None:
        digest = hashlib.sha256(name.encode()).hexdigest()[:12]
        path = _FOLDER / f"shardcheck-{os.getuid()}-{digest}.lock"
        file = open(os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb")  # noqa: PTH123, SIM115
        self._held.append(file)
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            if not self._told:
                print(
                    f"shardcheck: waiting for another run to leave the devices ({path})",
                    file=sys.stderr,
                )
            self._told = True
            fcntl.flock(file, kind)

    def acquire(self) -> None:
        self._take("all", fcntl.LOCK_SH if self._devices else fcntl.LOCK_EX)
        for device in self._devices:
            self._take(device, fcntl.LOCK_EX)

    def release(self) -> None:
        while self._held:
            self._held.pop().close()
