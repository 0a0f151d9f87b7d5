"""The GPUs that `--target` can compile for. The figures are those of each card's SXM form."""

from typing import NamedTuple

INSTALL = 'pip install "jax[cuda13]=={version}"'
_PER_HOST = 8


class Gpu(NamedTuple):
    name: str
    compute_capability: int
    cores: int
    fpus_per_core: int
    clock_ghz: float
    shared_memory_per_core: int
    l2_bytes: int
    memory_bytes: int
    bytes_per_second: int

    def config(self) -> str:
        """XLA's `GpuTargetConfigProto`, as text."""
        extension = "ACCELERATED_FEATURES" if self.compute_capability >= 9 else "NONE"
        return f"""gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_core: {self.shared_memory_per_core}
  shared_memory_per_block_optin: {self.shared_memory_per_core - 1024}
  core_count: {self.cores} fpus_per_core: {self.fpus_per_core} clock_rate_ghz: {self.clock_ghz}
  l2_cache_size: {self.l2_bytes} device_memory_size: {self.memory_bytes}
  memory_bandwidth: {self.bytes_per_second}
  cuda_compute_capability {{ major: {self.compute_capability} feature_extension: {extension} }}
}}
platform_name: "CUDA" device_description_str: "{self.name}"
dnn_version_info {{ major: 9 minor: 10 }} runtime_version {{ major: 13 }}"""


TARGETS = {
    "a100": Gpu(
        "NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 164 << 10, 40 << 20, 79 << 30, 2039 * 10**9
    ),
    "h100": Gpu(
        "NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 228 << 10, 50 << 20, 79 << 30, 3352 * 10**9
    ),
    "b200": Gpu("NVIDIA B200", 10, 148, 128, 1.965, 228 << 10, 126 << 20, 178 << 30, 7672 * 10**9),
}


def topology(devices: int) -> str:
    """Partitions, hosts, and GPUs on each host."""
    return f"1x{-(-devices // _PER_HOST)}x{_PER_HOST}"


def nearest_target(compute_capability: float) -> str:
    return min(
        TARGETS, key=lambda name: abs(TARGETS[name].compute_capability - int(compute_capability))
    )
