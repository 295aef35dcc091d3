"""Prints each optimizer's held-out loss at its default rate, a third of it, and three times it.

python -m tools.benchmarks.rates TEXT_FILE [--scratch]
"""

import argparse
import tempfile

import gpt2_jax
from gpt2_jax import config as config_lib
from gpt2_jax.planning import step_configs
from gpt2_jax.step import optimizers

QUIET = {"train.sample_every": 0, "train.save_every": 0, "train.eval_every": 10**6}
TUNING = {
    "data.seq_len": 128,
    "train.steps": 10,
    "train.batch_size": 1,
    "train.eval_sequences": 4,
    "optimizer.schedule": "constant",
    "optimizer.warmup_steps": 3,
}
SCRATCH = {
    "train.eval_sequences": 64,
    "model.n_layer": 2,
    "model.n_head": 2,
    "model.n_embd": 128,
    "model.tokenizer": "train",
    "model.vocab_size": 512,
    "data.seq_len": 64,
    "train.steps": 200,
    "train.batch_size": 8,
    "optimizer.warmup_steps": 20,
}


def held_out_loss(config, rate: float) -> float:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        changed = config.changed({"optimizer.learning_rate": rate})
        gpt2_jax.finetune(changed, folder, on_update=rows.append)
    return rows[-1]["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file")
    parser.add_argument("--scratch", action="store_true", help="a tiny new model, not 124M")
    parser.add_argument("--optimizers", nargs="+", default=list(optimizers.DEFAULTS))
    args = parser.parse_args()
    preset, changes = ("scratch", SCRATCH) if args.scratch else ("demo", TUNING)
    for name in args.optimizers:
        own = {"data.train": args.text_file, "data.holdout": "end", "optimizer.name": name}
        config = config_lib.load(preset).changed(QUIET | changes | own)
        default = step_configs.optimizer_settings(config)["learning_rate"]
        losses = [f"{held_out_loss(config, default * factor):.3f}" for factor in (1 / 3, 1, 3)]
        print(f"| `{name}` | {default:g} | {' | '.join(losses)} |", flush=True)


if __name__ == "__main__":
    main()
