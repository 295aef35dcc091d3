"""Prints the table of peak memory that the TPU compiler gives. Needs the `tpu` extra.

python -m tools.benchmarks.memory_table
"""

from gpt2_jax import config as config_lib
from gpt2_jax.planning import fit

PLAIN = {"memory.remat": "full", "train.micro_batch_size": 1, "train.sample_every": 0}
PLAIN |= {"train.batch_size": 8, "mesh.fsdp": -1}
LEAN = PLAIN | {"memory.step": "layerwise", "precision.weights": "bfloat16"}
STANDARD = PLAIN | {"memory.step": "standard", "precision.weights": "float32"}
UNFUSED = {"model.attention": "xla"}
ROWS: list[tuple[str, str, dict]] = [
    ("774m", "v5e-1", STANDARD),
    ("774m", "v5e-1", LEAN | {"train.batch_size": 1}),
    ("1558m", "v5e-1", LEAN | {"train.batch_size": 1}),
    ("1558m", "v5e-1", LEAN),
    ("1558m", "v5e-1", LEAN | {"train.batch_size": 128}),
    ("1558m", "v5e-8", STANDARD),
    ("774m", "v5e-1", {}),
    ("1558m", "v5e-1", {}),
    ("774m", "v5e-1", UNFUSED),
    ("1558m", "v5e-1", UNFUSED),
]


def main() -> None:
    print(
        "| model | device | settings | batch | micro-batch | peak GiB a chip |",
        "|---" * 6 + "|",
        sep="\n",
    )
    for preset, device, changes in ROWS:
        plan = fit.check(config_lib.load(preset).changed(changes), device)
        settings = "{step_kind}, {weights} weights"
        if changes in ({}, UNFUSED):
            settings = "the preset, with {attention} attention and remat {remat}"
        settings += ", one block input in {keep_every} kept" * (plan["keep_every"] > 1)
        row = f"| {{model}} | {{device}} | {settings} | "
        row += "{batch_size} | {micro_batch_size} | {peak_gib:.2f} |"
        print(row.format(**plan), flush=True)


if __name__ == "__main__":
    main()
