"""Compares the estimate of memory with the GPU compiler's figure, over varied settings.

JAX_PLATFORMS=cpu python -m tools.checks.estimate [NUMBER ...]

Needs the `cuda` extra, but no GPU. Exits 1 if an estimate is below the compiler.
"""

import dataclasses
import sys

import jax

from gpt2_jax.config import keys
from gpt2_jax.config.keys import Config
from gpt2_jax.model.config import ModelConfig
from gpt2_jax.planning import candidates, estimate, measure, targets
from gpt2_jax.planning.workload import Workload
from gpt2_jax.runtime import GIB

SHAPES = {
    "tiny": ModelConfig(4, 4, 256, 512, 8000),
    "124M": ModelConfig(12, 12, 768),
    "355M": ModelConfig(24, 16, 1024),
    "774M": ModelConfig(36, 20, 1280),
    "1558M": ModelConfig(48, 25, 1600),
    "Neo-2.7B": ModelConfig(32, 20, 2560, 2048, qkv_bias=False, windows=(0, 256) * 16),
}
SHAPES["wide-untied"] = dataclasses.replace(SHAPES["355M"], n_inner=8192, tied=False)
LEAN = "step=layerwise weights=bfloat16"
# A model, a device, and settings by their keys' last names. The batch is 8 x 1,024 unless set.
# "packed" stands for short examples, and "all" adds validation and sampling.
CASES = [
    "774M h100 micro_batch_size=8 remat=none",
    "774M h100 micro_batch_size=8 remat=matmuls all",
    "774M t4 micro_batch_size=2 remat=matmuls all",
    "774M t4-2 micro_batch_size=4 remat=full",
    f"1558M t4 micro_batch_size=8 {LEAN} all",
    f"1558M t4 micro_batch_size=1 batch_size=64 keep_every=4 {LEAN}",
    f"Neo-2.7B t4 micro_batch_size=1 batch_size=4 seq_len=2048 {LEAN} all",
    "355M a100 micro_batch_size=4 remat=none dropout=0.1 name=adamw",
    "355M l4 micro_batch_size=8 remat=full top_layers=6 weights=bfloat16 name=sm3",
    "124M t4 micro_batch_size=4 remat=none compute=float32 name=sgd",
    "124M a100 micro_batch_size=16 batch_size=128 remat=matmuls packed",
    "124M t4 micro_batch_size=2 remat=full name=muon",
    "wide-untied t4 micro_batch_size=4 remat=matmuls",
    "tiny t4 micro_batch_size=32 batch_size=32 seq_len=128 remat=full all",
]
KEYS = {key.split(".")[1]: key for key in keys.KEYS}
SHORT_EXAMPLES = Workload(masked=True, longest=250, sample=tuple((n,) for n in range(20, 120)))


def step_config_of(case: str) -> candidates.StepConfig:
    model, device, *words = case.split()
    settings = {KEYS[name]: x for name, x in (word.split("=") for word in words if "=" in word)}
    changes = {key: keys.KEYS[key].kind(value) for key, value in settings.items()}
    config = Config().changed({"model.source": model} | changes)
    usual = {"data.seq_len": 1024, "train.batch_size": 8, "optimizer.name": "adafactor"}
    usual |= {"memory.step": "standard", "precision.weights": "float32"}
    config = config.filled(usual)
    workload = SHORT_EXAMPLES if "packed" in words else None
    return candidates.candidates(config, SHAPES[model], targets.compile_only_gpu(device), workload)[
        0
    ]


def main() -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    print(
        "| Settings | Program | Compiler GiB | Estimate GiB | Ratio |", "|---" * 5 + "|", sep="\n"
    )
    ratios = []
    for case in [CASES[int(number)] for number in sys.argv[1:]] or CASES:
        step_config = step_config_of(case)
        figures = {"update": (measure.step(step_config, 2**50).need, estimate.step(step_config))}
        if case.endswith(" all"):
            sizes = (step_config.seq_len, step_config.seq_len)
            figures["validation"] = (
                measure.validation(step_config),
                estimate.validation(step_config),
            )
            figures["sampling"] = (
                measure.sampling(step_config, *sizes, 16 * GIB),
                estimate.sampling(step_config, *sizes, 16 * GIB),
            )
        for name, (compiled, estimated) in figures.items():
            assert compiled, f"The compiler gave no figure for {name}."
            ratios.append(estimated / compiled)
            numbers = f"{compiled / GIB:.3f} | {estimated / GIB:.3f} | {ratios[-1]:.2f}"
            print(f"| {case} | {name} | {numbers} |", flush=True)
    sys.exit(min(ratios) < 1)


if __name__ == "__main__":
    main()
