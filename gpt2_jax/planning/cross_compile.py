"""Plans for devices that are only named, in a child process.

A compiler without its device needs an environment of its own, must leave this machine's
accelerator alone, and in some versions crashes.
"""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from gpt2_jax import config as config_lib
from gpt2_jax.config.keys import Config
from gpt2_jax.errors import UserError, notice
from gpt2_jax.model.config import ModelConfig
from gpt2_jax.planning import targets
from gpt2_jax.planning.disk import Disk
from gpt2_jax.planning.report import PlanReply, answer

_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "2",  # an estimate lays its mesh over these
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # loading a program would need the device
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",  # JAX 0.7 would refuse its plugin for lack of a driver
}
# Lets libtpu compile with no chip, no cloud metadata, and beside another process that has it.
TPU_COMPILER_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


class PlanRequest(NamedTuple):
    """A question holds all that the child process needs to make a plan."""

    config: Config
    shape: ModelConfig
    device: str
    gib: float | None
    hlo: bool
    disk: Disk = Disk()


class _Crashed(UserError):
    """The child ended without an answer."""


def ask(question: PlanRequest) -> PlanReply:
    """Returns the report for a named GPU or TPU, and the compiled step if it is asked for."""
    return _for_gpu(question) if question.device in targets.GPUS else _for_tpu(question)


def _for_gpu(question: PlanRequest) -> PlanReply:
    problem = "The GPU compiler is not installed"
    fix = "install the `cuda` extra (Linux only; it needs no GPU)"
    if targets.has_gpu_compiler():
        try:
            return _in_child(question, "compile_only_gpu")
        except _Crashed as crash:
            problem, fix = f"The GPU compiler failed ({crash})", "pip install -U 'jax[cuda12]'"
    if question.hlo:
        raise UserError(f"{problem}, and --hlo needs it: {fix}.")
    notice(f"{problem}, so this is an estimate. For the exact figure, {fix}.")
    return _in_child(question, "estimated_gpu")


def _for_tpu(question: PlanRequest) -> PlanReply:
    targets.parse_tpu(question.device)
    if importlib.util.find_spec("libtpu") is None:
        raise UserError(
            f"A plan for {question.device} needs the TPU compiler. Install the `tpu` extra "
            "(Linux only), or give --memory_gib alone for an estimate."
        )
    try:
        return _in_child(question, "compile_only_tpu")
    except _Crashed as crash:
        raise UserError(
            f"The TPU compiler failed ({crash}). Without a chip it needs a recent JAX: "
            "pip install -U 'jax[tpu]'. Where the TPU is, leave --device out."
        ) from None


def _in_child(question: PlanRequest, kind: str) -> PlanReply:
    """`kind` names the function of `targets` that makes the devices."""
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | _ENVIRONMENT | {"PYTHONPATH": path.rstrip(os.pathsep)}
    config, shape, *rest = question
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=json.dumps([kind, config.flat(), shape.to_record(), *rest]),
        env={**environment, **TPU_COMPILER_ENVIRONMENT}
        if kind == "compile_only_tpu"
        else environment,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if child.returncode:
        reason = (child.stderr.strip().splitlines() or [""])[-1][:300]
        raise _Crashed(f"exit {child.returncode}: {reason}")
    reply = json.loads(child.stdout.splitlines()[-1])
    if "error" in reply:
        raise UserError(reply["error"])
    return reply["report"], reply["step"]


def _answer_parent() -> None:
    kind, flat, shape, device, gib, hlo, disk = json.load(sys.stdin)
    config = config_lib.checked(Config().changed(flat))
    try:
        target = dataclasses.replace(getattr(targets, kind)(device, gib), disk=Disk.from_json(disk))
        report, step = answer(config, ModelConfig.from_record(shape), target, hlo)
        print(json.dumps({"report": report, "step": step}))
    except UserError as error:
        print(json.dumps({"error": str(error)}))


if __name__ == "__main__":
    _answer_parent()
