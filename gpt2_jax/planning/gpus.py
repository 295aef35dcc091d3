"""Describes a GPU to XLA, which then compiles for it with no card and no driver."""

import importlib.util
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.experimental import topologies

KIB, MIB = 2**10, 2**20


class Gpu(NamedTuple):
    """By NVIDIA's data sheets, and the CUDA guide's table of compute capabilities."""

    kind: str
    capability: tuple[int, int]
    memory: int  # bytes that CUDA offers
    gb_per_second: int
    l2_mib: int
    ghz: float
    cores: int  # streaming multiprocessors; the next three are for each of them
    lanes: int
    threads: int
    shared_kib: int
    cards: int = 1


_T4 = Gpu("Tesla T4", (7, 5), 15102 * MIB, 320, 4, 1.59, 40, 64, 1024, 64)
GPUS = {
    "t4": _T4,
    "t4-2": _T4._replace(cards=2),  # Kaggle's pair
    "l4": Gpu("NVIDIA L4", (8, 9), 22488 * MIB, 300, 48, 2.04, 58, 128, 1536, 99),
    "a100": Gpu("NVIDIA A100-SXM4-40GB", (8, 0), 40339 * MIB, 1555, 40, 1.41, 108, 64, 2048, 163),
    "h100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 81008 * MIB, 3352, 50, 1.98, 132, 128, 2048, 227),
}


def has_compiler() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))


def described_devices(name: str) -> Sequence[jax.Device]:
    """Devices that programs can be compiled for, but not run on."""
    gpu = GPUS[name]
    major, minor = gpu.capability
    fields = {  # of XLA's GpuDeviceInfoProto
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
        "device_memory_size": gpu.memory,
        "memory_bandwidth": gpu.gb_per_second * 10**9,
        "l2_cache_size": gpu.l2_mib * MIB,
        "clock_rate_ghz": gpu.ghz,
        "core_count": gpu.cores,
        "fpus_per_core": gpu.lanes,
        "threads_per_core_limit": gpu.threads,
        "shared_memory_per_core": gpu.shared_kib * KIB,
        "shared_memory_per_block_optin": gpu.shared_kib * KIB,
        # The same on every card.
        "shared_memory_per_block": 48 * KIB,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    info = " ".join(f"{field}: {value}" for field, value in fields.items())
    target = (
        f'platform_name: "CUDA" device_description_str: "{gpu.kind}" '
        f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {info} }}"
    )
    jax.devices()  # loads the plugin
    layout = f"1x1x{gpu.cards}"  # slices, hosts, devices
    return topologies.get_topology_desc(name, "cuda", target_config=target, topology=layout).devices
