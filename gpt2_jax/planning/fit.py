"""Says whether a run fits: as fields for programs, and as text for people."""

import importlib.util
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from gpt2_jax import config as config_lib
from gpt2_jax import runtime
from gpt2_jax.errors import UserError
from gpt2_jax.model.shape import Shape, weight_count
from gpt2_jax.planning import advice, kernels, starting_point, targets
from gpt2_jax.planning.plans import Plan, make_plan
from gpt2_jax.runtime import GIB
from gpt2_jax.storage.cache import cache_folder

Report = dict[str, Any]

# Lets libtpu compile with no chip, no cloud metadata, and beside another process that has it.
TPU_COMPILER_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-1",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def check(config: ConfigDict, device: str | None = None, memory_gib: float | None = None) -> Report:
    if memory_gib is not None and not (math.isfinite(memory_gib) and memory_gib > 0):
        raise UserError(f"memory_gib cannot be {memory_gib}. Give the GiB of one device.")
    config, device = config_lib.checked(config), (device or "").lower()
    shape = starting_point.expected_shape(config)
    if device not in ("", "t4"):
        targets.parse_tpu(device)
        return _for_absent_tpu(config, shape, device, memory_gib)
    runtime.start(cache_folder("programs"))
    if device or memory_gib:
        gib = memory_gib or runtime.GPU_SHARE * targets.T4_GIB
        target = targets.absent_gpu(device or f"a GPU of {gib:g} GiB", gib)
    else:
        target = targets.present()
    return report(config, make_plan(config, shape, target))


def _for_absent_tpu(config: ConfigDict, shape: Shape, device: str, gib: float | None) -> Report:
    """In a child process: the compiler needs its own environment, and old versions crash."""
    if importlib.util.find_spec("libtpu") is None:
        raise UserError(
            f"A plan for {device} needs the TPU compiler. Install the `tpu` extra (Linux only), "
            "or give --memory_gib alone for an estimate."
        )
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=json.dumps([config_lib.flatten(config), shape.to_record(), device, gib]),
        env=os.environ | TPU_COMPILER_ENVIRONMENT | {"PYTHONPATH": path.rstrip(os.pathsep)},
        capture_output=True,
        encoding="utf-8",
    )
    if child.returncode:
        reason = (child.stderr.strip().splitlines() or [""])[-1][:300]
        raise UserError(
            f"The TPU compiler failed (exit {child.returncode}: {reason}). Without a chip it needs "
            "a recent JAX: pip install -U 'jax[tpu]'. Where the TPU is, leave --device out."
        )
    answer = json.loads(child.stdout.splitlines()[-1])
    if "error" in answer:
        raise UserError(answer["error"])
    return answer


def _answer_parent() -> None:
    flat, shape, device, gib = json.load(sys.stdin)
    config = config_lib.checked(config_lib.changed(config_lib.default_config(), flat))
    try:
        answer = report(
            config, make_plan(config, Shape.from_record(shape), targets.absent_tpu(device, gib))
        )
    except UserError as error:
        answer = {"error": str(error)}
    print(json.dumps(answer))


def report(config: ConfigDict, plan: Plan) -> Report:
    recipe, target, setup = plan.recipe, plan.target, plan.recipe.setup
    found = None if plan.fits else advice.advise(config, setup.shape, target)

    def gib(size: int | None) -> float | None:
        return None if size is None else round(size / GIB, 3)

    return {
        "fits": plan.fits,
        "peak_gib": gib(plan.peak),
        "limit_gib": gib(target.limit),
        "method": plan.method,
        "micro_batch_size": recipe.micro_batch_size,
        "step_kind": recipe.step_kind,
        "model": config.model.source or "from scratch",
        "parameters": weight_count(setup.shape),
        "device": target.name,
        "mesh": dict(setup.mesh.shape),
        "weights": recipe.weights,
        "compute": setup.compute,
        "attention": setup.kernel,
        "attention_reason": kernels.attention(config, setup.shape, target)[1],
        "optimizer": recipe.optimizer.name,
        "remat": setup.remat,
        "keep_every": recipe.keep_every,
        "batch_size": recipe.batch_size,
        "seq_len": recipe.seq_len,
        "passes": recipe.passes,
        "trained_layers": setup.shape.n_layer - recipe.frozen_layers,
        "trains_embeddings": recipe.embeddings,
        "resident_gib": {name: gib(size) for name, size in plan.resident.items()},
        "passing_gib": {name: gib(size) for name, size in plan.passing.items()},
        "host_gib": gib(plan.host),
        "host_limit_gib": gib(target.host_limit),
        "advice": found and found[0],
        "advice_peak_gib": found and gib(found[1].peak),
    }


def summary(fields: Report) -> str:
    def listed(parts: dict[str, float]) -> str:
        return ", ".join(f"{name} {size:.2f}" for name, size in parts.items())

    mesh = " x ".join(f"{axis} {size}" for axis, size in fields["mesh"].items())
    how = "by the compiler" if fields["method"] == "compiler" else "an estimate"
    kept = "; keeps one block input in {keep_every}" * (fields["keep_every"] > 1)
    frozen = "" if fields["trains_embeddings"] else "not "
    lines = [
        "Model:      {model}, {parameters:,} weights",
        "Trained:    {trained_layers} blocks, and " + frozen + "the embeddings",
        "Devices:    {device}; mesh " + mesh,
        "Precision:  {weights} weights, {compute} compute",
        "Attention:  {attention} ({attention_reason})",
        "Step:       {step_kind}, {optimizer}, remat {remat}" + kept,
        "Batch:      {batch_size} x {seq_len} tokens; "
        "{passes} pass(es) of {micro_batch_size} a device",
        "Memory:     {peak_gib:.2f} of {limit_gib:.2f} GiB a device, " + how,
        "  always:   " + listed(fields["resident_gib"]),
        "  at times: " + listed(fields["passing_gib"]),
        "Host:       about {host_gib:.1f}"
        + " of {host_limit_gib:.1f}" * bool(fields["host_limit_gib"])
        + " GiB",
    ]
    return "\n".join(lines).format(**fields)


def verdict(fields: Report) -> str:
    if fields["fits"]:
        return "The run fits."
    where, need, limit = "each device", fields["peak_gib"], fields["limit_gib"]
    if need <= limit:
        where, need, limit = "the host", fields["host_gib"], fields["host_limit_gib"]
    problem = f"The run does not fit: it needs {need:.2f} GiB on {where}, which has {limit:.2f}."
    if not fields["advice"]:
        return f"{problem} No setting that was tried fits. Use a smaller model or more devices."
    flags = " ".join(fields["advice"])
    return (
        f"{problem} It fits, in as little as {fields['advice_peak_gib']:.2f} GiB, with:\n  {flags}"
    )


if __name__ == "__main__":
    _answer_parent()
