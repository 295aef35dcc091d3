"""gpt2_jax's side of tools/benchmark.py."""

import benchmark_clock as clocks  # isort: skip

import os
import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers

import gpt2_jax
from gpt2_jax import config as config_lib
from gpt2_jax import runtime, sharding
from gpt2_jax.api import Model
from gpt2_jax.data.dataset import open_dataset
from gpt2_jax.model import kernel_check
from gpt2_jax.model.hardware import Hardware, inference_setup
from gpt2_jax.model.products import contract
from gpt2_jax.model.shape import Shape
from gpt2_jax.planning import plans, starting_point, targets
from gpt2_jax.step import steps
from gpt2_jax.step.state import first_state
from gpt2_jax.weights.placement import place

HERE = Shape(12, 12, 768)


def configured(work: dict):
    """The size's preset or the named one, on random ids, with nothing between the updates."""
    np.random.default_rng(0).integers(50256, size=2**20, dtype=np.uint16).tofile("tokens.bin")
    changes = {
        "data.train": "tokens.bin",
        "data.cache_dir": "cache",
        "train.batch_size": work["batch"],
    }
    changes |= {
        f"train.{key}": 0 for key in ("eval_every", "sample_every", "save_every", "save_minutes")
    }
    if "preset" in work:
        changes["model.source"] = work["size"]
    if not work["hub"]:
        words = {f"w{i} ": i for i in range(50256)} | {"<|endoftext|>": 50256}
        tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0 ")).save("tokenizer.json")
        changes |= {f"model.{key}": work["shape"][key] for key in ("n_layer", "n_head", "n_embd")}
        changes |= {"model.source": "", "model.tokenizer": "tokenizer.json"}
    preset = gpt2_jax.get_config(work.get("preset", work["size"]))
    return config_lib.changed(preset, changes | work.get("config", {}))


def planned(config, facts: dict) -> plans.Plan:
    plan = plans.make_plan(config, starting_point.expected_shape(config), targets.present())
    setup = plan.recipe.setup
    facts |= {"how": f" ({setup.compute}, remat {setup.remat})", "planned_gib": plan.peak / 2**30}
    return plan


def loop(work: dict, clock: clocks.Clock, facts: dict) -> None:
    config = configured(work)
    config.train.steps = work["repeats"] + 2  # the last one waits for its save
    try:
        gpt2_jax.finetune(config, "run", on_update=clock.tick)
    finally:
        planned(config, facts)


def bare(work: dict, clock: clocks.Clock, facts: dict) -> None:
    config = configured(work)
    plan, source = planned(config, facts), starting_point.source(config)
    recipe = plan.recipe
    batch = steps.device_batch(recipe, open_dataset(config.data, source.tokenizer()).train, 1)
    state = first_state(recipe, place(source, recipe.setup.mesh, recipe.weights))
    while True:
        state, _ = jax.block_until_ready(plan.step(state, batch, np.float32(1e-5)))
        clock.tick()


def generate(work: dict, clock: clocks.Clock, facts: dict) -> None:
    model = Model(starting_point.source(configured(work)), work.get("compute"))
    compute = Hardware.of(jax.devices()[0]).compute_type(work.get("compute") or "auto")
    facts |= {"tokens": work["batch"] * work["new"], "how": f" ({compute})"}
    lengths = {"min_new_tokens": work["new"], "max_new_tokens": work["new"]}
    clock.run(lambda: model.generate("The", num_samples=work["batch"], **lengths))


def examples(work: dict, clock: clocks.Clock, facts: dict) -> None:
    """The whole loop on a table, counted in examples."""
    facts["tokens"] = work["batch"]
    config = config_lib.changed(configured(work), work["data"])
    config.train.steps = work["repeats"] + 2
    gpt2_jax.finetune(config, "run", on_update=clock.tick)


def products() -> dict:
    """The best rate of one device on large square matrices, in its fast precision."""
    setup = inference_setup(HERE, sharding.make_mesh(devices=jax.local_devices()[:1]), "auto")
    size = 2048 if setup.platform == "cpu" else 8192
    matrix = jnp.asarray(np.random.default_rng(0).standard_normal((size, size), "f4"), setup.dtype)
    product, seconds = (
        jax.jit(lambda a, b: contract("ik,kj->ij", setup, a, b, wide=False).astype(a.dtype)),
        [],
    )
    for _ in range(60):
        began = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        seconds.append(time.perf_counter() - began)
    about = f"{targets.present().name}, JAX {jax.__version__}, {setup.compute}"
    rate = jax.device_count() * 2 * size**3 / statistics.quantiles(seconds, n=10)[0]
    return {"platform": setup.platform, "about": about, "flops": rate}


def kernels() -> dict:
    setup = inference_setup(HERE, sharding.make_mesh(devices=jax.local_devices()[:1]), "auto")
    name, _ = Hardware.of(jax.devices()[0]).kernel(HERE, 1024, setup.compute, 0)
    return {"name": name, "error": kernel_check.error(name, 64, 1024, setup.compute)}


def peak_gib() -> float:
    stats = jax.local_devices()[0].memory_stats()
    return stats["peak_bytes_in_use"] / 2**30 if stats else clocks.resident_gib()


def run(task: str, work: dict) -> dict:
    os.environ["GPT2_JAX_CACHE"] = os.getcwd()  # so that the first step includes compiling
    runtime.start(Path("programs").resolve())
    if task in ("products", "kernels"):
        return globals()[task]()
    return clocks.timed(globals()[task], work, peak_gib)


if __name__ == "__main__":
    clocks.answer(run)
