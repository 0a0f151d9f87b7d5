"""The known faults that XLA's GPU compiler has, and its CPU compiler does not."""

from shardcheck.triage.fault import KnownFault

GPU_FAULTS: tuple[KnownFault, ...] = ()
