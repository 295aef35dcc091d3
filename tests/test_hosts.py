import json
import socket
import subprocess
import sys

import jax
import pytest

from gpt2_jax import hosts, runtime
from tests import support

JOIN = """
import jax, json
from gpt2_jax import hosts
hosts.join(automatically=True)
print(json.dumps(jax.config.values["jax_cuda_visible_devices"]))
"""


@pytest.mark.slow
def test_a_lone_slurm_task_sees_all_gpus_of_its_host():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    slurm = {"JOB_ID": 1, "STEP_NODELIST": "127.0.0.1", "NTASKS": 1, "STEP_NUM_NODES": 1}
    env = {f"SLURM_{key}": str(x) for key, x in (slurm | {"PROCID": 0, "LOCALID": 0}).items()}
    env |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    printed = subprocess.check_output([sys.executable, "-c", JOIN], env=support.environment(**env))
    assert json.loads(printed) == "all"


@pytest.mark.parametrize(
    "variables, expected",
    [
        ("SLURM_NTASKS=16 SLURM_STEP_NUM_NODES=2 CUDA_VISIBLE_DEVICES=0,1", None),
        ("SLURM_NTASKS=2 SLURM_STEP_NUM_NODES=2 CUDA_VISIBLE_DEVICES=0,1", []),
        ("SLURM_NTASKS=16 SLURM_STEP_NUM_NODES=2 CUDA_VISIBLE_DEVICES=3", []),
        ("SLURM_NTASKS=2 SLURM_STEP_NUM_NODES=2 JAX_LOCAL_DEVICE_IDS=1", None),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=1", []),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4", None),
    ],
)
def test_tasks_that_share_gpus_take_one_each(monkeypatch, variables, expected):
    given = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: given.update(options))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    hosts.join(automatically=True)
    assert given and given.get("local_device_ids") == expected


@pytest.mark.parametrize("host, narrow", [("127.0.0.1", True), ("localhost", True), ("a", False)])
def test_the_first_host_listens_only_at_the_address_that_is_given(monkeypatch, host, narrow):
    given = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: given.update(options))
    variables = {"COORDINATOR_ADDRESS": f"{host}:1234", "NUM_PROCESSES": "2", "PROCESS_ID": "0"}
    for name, value in variables.items():
        monkeypatch.setenv(f"JAX_{name}", value)
    hosts.join()
    assert given["coordinator_bind_address"] == (f"{host}:1234" if narrow else None)


@pytest.mark.parametrize("count, cached", [(1, True), (2, False)])
def test_several_gpu_hosts_use_no_compilation_cache(monkeypatch, tmp_path, count, cached):
    updates = {}
    monkeypatch.setattr(jax.config, "update", updates.__setitem__)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "process_count", lambda: count)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    runtime.start(tmp_path)
    assert updates.get("jax_enable_compilation_cache", True) == cached
