"""Describes the devices that a plan is for: those present, or some that are only compiled for."""

import dataclasses
import importlib.util
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.experimental import topologies

from gpt2_jax import hosts, runtime
from gpt2_jax.errors import UserError
from gpt2_jax.model import kernel_check
from gpt2_jax.model.hardware import Hardware
from gpt2_jax.planning.disk import Disk
from gpt2_jax.runtime import GIB

COLAB_HOST = 12 * 10**9
KIB, MIB = 2**10, 2**20


class Gpu(NamedTuple):
    """Describes a card, by NVIDIA's data sheets and the CUDA guide's compute capabilities."""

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


class Chip(NamedTuple):
    """Describes one generation of TPU."""

    kind: str
    gib: float  # what the compiler allows one device
    topologies: dict[int, str]  # by the number in the TPU's name


_SLICES = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8"}
TPUS = {
    "v2": Chip("TPU v2", 7.48, {8: "2x2", 32: "4x4"}),
    "v3": Chip("TPU v3", 15.48, {8: "2x2", 32: "4x4"}),
    "v4": Chip("TPU v4", 30.75, {8: "2x2x1", 16: "2x2x2", 32: "2x2x4"}),
    "v5e": Chip("TPU v5 lite", 15.75, _SLICES),
    "v6e": Chip("TPU v6 lite", 31.25, _SLICES),
}


@dataclasses.dataclass(frozen=True)
class Target:
    """A target holds the devices that a plan is made for, with their memory and the disk."""

    name: str
    hardware: Hardware
    devices: Sequence[jax.Device]
    limit: int  # bytes on one device
    host_limit: int | None
    method: str = "compiler"
    present: bool = False
    disk: Disk = Disk()


def present() -> Target:
    """Returns the devices of this process and its fellow hosts. All must call this together."""
    kernel_check.forget()  # every run tries its kernel anew
    device, count = jax.local_devices()[0], jax.device_count()
    host = runtime.host_memory()
    on_cpu = device.platform == "cpu"
    limit = host // jax.local_device_count() if on_cpu else runtime.free_memory(device)
    # Every host must come to the same plan.
    limit, host = (-mib * 2**20 for mib in hosts.largest(-(limit >> 20), -(host >> 20)))
    name = f"{count} x {device.device_kind}"
    return Target(name, Hardware.of(device), jax.devices(), limit, host, present=True)


def estimated_gpu(name: str, gib: float | None = None) -> Target:
    """Returns a GPU whose memory use is estimated, which needs no compiler.

    An unknown card is taken to be like a T4, which errs on the large side.
    """
    if name not in GPUS:
        hardware, limit = Hardware("gpu", "GPU", "float16"), int((gib or 0) * GIB)
        return Target(name, hardware, jax.local_devices()[:1], limit, None, "estimate")
    return _gpu(name, gib, jax.devices()[: GPUS[name].cards], "estimate")


def compile_only_gpu(name: str, gib: float | None = None) -> Target:
    """Returns a GPU that programs are compiled for, with no card and no driver.

    It needs the `cuda` extra, and a process with JAX_PLATFORMS=cpu.
    """
    return _gpu(name, gib, _described_devices(name), "compiler")


def _gpu(name: str, gib: float | None, devices: Sequence[jax.Device], method: str) -> Target:
    card = GPUS[name]
    limit = int(gib * GIB if gib else runtime.GPU_SHARE * card.memory)
    hardware = Hardware("gpu", card.kind, "bfloat16" if card.capability >= (8, 0) else "float16")
    return Target(name, hardware, devices, limit, COLAB_HOST if name == "t4" else None, method)


def parse_tpu(name: str) -> tuple[str, int]:
    """Returns the generation and the count in a name such as `v5e-8`."""
    match = re.fullmatch(r"(v\w+)(?:-(\d+))?", name)
    if match and match[1] in TPUS:
        count = int(match[2] or min(TPUS[match[1]].topologies))
        if count in TPUS[match[1]].topologies:
            return match[1], count
    known = [f"{family}-{count}" for family, chip in TPUS.items() for count in chip.topologies]
    raise UserError(
        f"There is no device {name!r}. Choose from: {', '.join([*GPUS, *known])}. "
        "For another GPU, give --memory_gib alone."
    )


def compile_only_tpu(name: str, gib: float | None) -> Target:
    """Returns a TPU that programs are compiled for, with no chip.

    It loads the TPU compiler, so it belongs in a process of its own.
    """
    family, count = parse_tpu(name)
    chip = TPUS[family]
    bounds = {"chips_per_host_bounds": (1, 1, 1)} if count == 1 else {}
    topology = topologies.get_topology_desc(f"{family}:{chip.topologies[count]}", "tpu", **bounds)
    hardware = Hardware("tpu", chip.kind, "bfloat16")
    limit, host = int((gib or chip.gib) * GIB), COLAB_HOST if count == 1 else None
    return Target(f"{family}-{count}", hardware, topology.devices, limit, host)


def has_gpu_compiler() -> bool:
    """Returns whether JAX's CUDA plugin is installed."""
    return any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))


def _described_devices(name: str) -> Sequence[jax.Device]:
    """Describes a card to XLA, and returns devices that programs can be compiled for."""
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
