"""Several hosts: joining them, and keeping their decisions the same."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils

from gpt2_jax.errors import UserError

HEARTBEAT_SECONDS = 40  # after this long without a sign of one host, the others end

T = TypeVar("T")


def join(automatically: bool = False) -> None:
    """Must come before any use of a device."""
    if jax.distributed.is_initialized():
        return
    options: dict[str, Any] = {"heartbeat_timeout_seconds": HEARTBEAT_SECONDS}
    if "JAX_NUM_PROCESSES" in os.environ:
        try:
            options["coordinator_address"] = address = os.environ["JAX_COORDINATOR_ADDRESS"]
            given = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS")
            options["coordinator_bind_address"] = given or _own(address)
            options["num_processes"] = int(os.environ["JAX_NUM_PROCESSES"])
            options["process_id"] = int(os.environ["JAX_PROCESS_ID"])
        except (KeyError, ValueError) as error:
            raise UserError(
                "Several hosts need JAX_COORDINATOR_ADDRESS (host:port), JAX_NUM_PROCESSES and "
                f"JAX_PROCESS_ID (whole numbers), but one is missing or wrong: {error}."
            ) from None
    elif not automatically and "," not in os.environ.get("TPU_WORKER_HOSTNAMES", ""):
        return
    if _has_its_devices_alone() and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        options["local_device_ids"] = []  # all; JAX would take the one of the task's local rank
    try:
        jax.distributed.initialize(**options)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"Cannot join the other hosts: {error} See docs/scaling.md.") from error


def _own(address: str) -> str | None:
    """Returns the address if it is one of this machine's, so that nothing else is listened on.

    A host's name is not, since a machine may resolve its own name otherwise than the others do.
    """
    own = {one.address for card in psutil.net_if_addrs().values() for one in card}
    return address if address.rpartition(":")[0].strip("[]") in {*own, "localhost"} else None


def _has_its_devices_alone() -> bool:
    """Whether Slurm or Open MPI starts one task a host, or shows each task a single GPU."""
    variable = os.environ.get
    alone = variable("SLURM_NTASKS", "no tasks") == variable("SLURM_STEP_NUM_NODES")
    visible = variable("CUDA_VISIBLE_DEVICES", "")
    single = visible != "" and "," not in visible
    return alone or single or variable("OMPI_COMM_WORLD_LOCAL_SIZE") == "1"


def is_leader() -> bool:
    """The leader alone writes logs and moves files."""
    return jax.process_index() == 0


def largest(*values: int) -> list[int]:
    """Each value's maximum over the hosts. All must call this together."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()


def together(action: Callable[[], T], kind: type[UserError] = UserError) -> T:
    """Runs `action` on each host. If it raises `kind` on one, it does on all."""
    try:
        result = action()
    except kind:
        largest(1)
        raise
    if largest(0)[0]:
        raise kind("another host could not go on; its output says why")
    return result


def on_leader(action: Callable[[], Any]) -> Any:
    """Runs `action` on the leader while the others wait."""
    return together(action if is_leader() else lambda: None)
