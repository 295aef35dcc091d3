"""The devices that a plan is made for: those present, or some that are only named."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.experimental import topologies

from gpt2_jax import hosts, runtime
from gpt2_jax.errors import UserError
from gpt2_jax.model import kernel_check
from gpt2_jax.model.hardware import Hardware
from gpt2_jax.planning import gpus
from gpt2_jax.planning.disk import Disk
from gpt2_jax.runtime import GIB

COLAB_HOST = 12 * 10**9


class Chip(NamedTuple):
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
    name: str
    hardware: Hardware
    devices: Sequence[jax.Device]
    limit: int  # bytes on one device
    host_limit: int | None
    method: str = "compiler"
    present: bool = False
    disk: Disk = Disk()


def present() -> Target:
    """The devices of this process and its fellow hosts. All must call this together."""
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
    """Needs no compiler. An unknown card is taken to be like a T4, which errs on the large side."""
    if name not in gpus.GPUS:
        hardware, limit = Hardware("gpu", "GPU", "float16"), int((gib or 0) * GIB)
        return Target(name, hardware, jax.local_devices()[:1], limit, None, "estimate")
    return _gpu(name, gib, jax.devices()[: gpus.GPUS[name].cards], "estimate")


def absent_gpu(name: str, gib: float | None = None) -> Target:
    """For the GPU compiler. Needs the `cuda` extra, and a process with JAX_PLATFORMS=cpu."""
    return _gpu(name, gib, gpus.described_devices(name), "compiler")


def _gpu(name: str, gib: float | None, devices: Sequence[jax.Device], method: str) -> Target:
    card = gpus.GPUS[name]
    limit = int(gib * GIB if gib else runtime.GPU_SHARE * card.memory)
    hardware = Hardware("gpu", card.kind, "bfloat16" if card.capability >= (8, 0) else "float16")
    return Target(name, hardware, devices, limit, COLAB_HOST if name == "t4" else None, method)


def parse_tpu(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(v\w+)(?:-(\d+))?", name)
    if match and match[1] in TPUS:
        count = int(match[2] or min(TPUS[match[1]].topologies))
        if count in TPUS[match[1]].topologies:
            return match[1], count
    known = [f"{family}-{count}" for family, chip in TPUS.items() for count in chip.topologies]
    raise UserError(
        f"There is no device {name!r}. Choose from: {', '.join([*gpus.GPUS, *known])}. "
        "For another GPU, give --memory_gib alone."
    )


def absent_tpu(name: str, gib: float | None) -> Target:
    """Loads the TPU compiler, so it belongs in a process of its own."""
    family, count = parse_tpu(name)
    chip = TPUS[family]
    bounds = {"chips_per_host_bounds": (1, 1, 1)} if count == 1 else {}
    topology = topologies.get_topology_desc(f"{family}:{chip.topologies[count]}", "tpu", **bounds)
    hardware = Hardware("tpu", chip.kind, "bfloat16")
    limit, host = int((gib or chip.gib) * GIB), COLAB_HOST if count == 1 else None
    return Target(f"{family}-{count}", hardware, topology.devices, limit, host)
