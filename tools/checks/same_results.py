"""Checks that two checkouts train alike, as they must across a refactoring.

python -m tools.checks.same_results record OLD_CHECKOUT > old.json
python -m tools.checks.same_results record . > new.json
python -m tools.checks.same_results compare old.json new.json

`record` trains a tiny model for a few updates on each task. It prints a digest of every batch, the
losses, and the compiled step's memory. `compare` exits 1 unless the digests are equal, the losses
are within 1e-5, and the memory is no greater.

Only public names of gpt2_jax are used, so any version can be recorded. The batches and the memory
are read where the compiled step is called, in JAX.
"""

import argparse
import contextlib
import hashlib
import json
import os
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np

TOLERANCE = 1e-5
STEPS, LAYERS, WIDTH, CONTEXT = 3, 2, 16, 96
WORDS = ["the", "cat", "sat", "on", "a", "mat"]

SETTINGS = {
    "model.dropout": 0.1,
    "data.validation_fraction": 0.2,
    "train.steps": STEPS,
    "train.batch_size": 4,
    "train.eval_every": STEPS,
    "train.sample_every": 0,
    "optimizer.learning_rate": 3e-3,
    "precision.compute": "float32",
    "memory.step": "standard",
}
LORA, LAYERWISE = {"lora.rank": 2}, {"memory.step": "layerwise"}
# By each case's name: its kind of rows, and its own settings.
CASES: dict[str, tuple[str, dict]] = {
    "text": ("text", {"data.examples": False, "data.seq_len": 32}),
    "prompts, LoRA": ("prompts", LORA),
    "chats, layerwise": ("chats", LAYERWISE),
    "classify": ("classify", {"task.lm_weight": 0.5}),
    "multilabel, layerwise": ("multilabel", LAYERWISE),
    "regress, LoRA": ("regress", LORA),
    "tag": ("tag", {}),
    "choose": ("choose", {}),
    "prefer, LoRA, layerwise": ("prefer", LORA | LAYERWISE),
}


def row(kind: str, rng: random.Random) -> dict:
    text, one, other = (" ".join(rng.choices(WORDS, k=rng.randint(2, 6))) for _ in range(3))
    turns = [{"role": "user", "content": text}, {"role": "assistant", "content": one}]
    span = {"start": 0, "end": text.index(" "), "label": rng.choice("xy")}
    rows: dict[str, dict] = {
        "text": {"text": f"{text} {one} {other}"},
        "prompts": {"prompt": text, "completion": f" {one}"},
        "chats": {"messages": turns},
        "classify": {"text": text, "label": rng.choice("abc")},
        "multilabel": {"text": text, "label": rng.sample("abc", rng.randint(1, 2))},
        "regress": {"text": text, "label": rng.random()},
        "tag": {"text": text, "spans": [span]},
        "choose": {"text": text, "candidates": [one, f"{other}."], "label": rng.randrange(2)},
        "prefer": {"prompt": text, "chosen": f" {one}", "rejected": f" {other}."},
    }
    return rows[kind]


def write_model(folder: Path) -> None:
    """Writes a GPT-2 over bytes with random weights, as transformers would save it."""
    import safetensors.numpy
    import tokenizers

    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    block = {"ln_1": (1,), "ln_2": (1,), "attn.c_attn": (1, 3), "attn.c_proj": (1, 1)}
    block |= {"mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    modules = {f"h.{i}.{name}": dims for i in range(LAYERS) for name, dims in block.items()}
    shapes = {"wte.weight": [len(tokens), WIDTH], "wpe.weight": [CONTEXT, WIDTH]}
    for name, widths in (modules | {"ln_f": (1,)}).items():
        shapes[f"{name}.weight"] = [WIDTH * count for count in widths]
        shapes[f"{name}.bias"] = [WIDTH * widths[-1]]
    rng = np.random.default_rng(0)
    tensors = {
        name: rng.normal("ln_" in name and name.endswith("weight"), 0.1, dims).astype("f4")
        for name, dims in shapes.items()
    }
    config = {"model_type": "gpt2", "n_layer": LAYERS, "n_head": 2, "n_embd": WIDTH}
    config |= {"n_positions": CONTEXT, "vocab_size": len(tokens)}
    folder.mkdir()
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")


@contextlib.contextmanager
def watched_steps() -> Iterator[dict]:
    """Yields a dict that gets the batches' digests and the memory of `step(state, batch, rate)`."""
    import jax

    call = jax.stages.Compiled.__call__
    seen: dict = {"batches": []}

    def watch(program, *args, **keywords):
        if len(args) == 3 and isinstance(args[2], np.floating):
            # Sorted, so that the names and the order of a batch's fields do not count.
            arrays = map(np.array, jax.tree.leaves(args[1]))
            parts = sorted(f"{x.dtype}{x.shape}".encode() + x.tobytes() for x in arrays)
            digest = hashlib.sha256(b"".join(parts)).hexdigest()[:16]
            use = program.memory_analysis()
            size = use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes
            seen["batches"].append(digest)
            seen["memory"] = size - use.alias_size_in_bytes
        return call(program, *args, **keywords)

    with mock.patch.object(jax.stages.Compiled, "__call__", watch):
        yield seen


def trained(name: str, model: Path) -> dict:
    import gpt2_jax

    (kind, own), rng = CASES[name], random.Random(0)
    data, run = model.with_name(f"{kind}.jsonl"), model.with_name(f"run-{kind}")
    data.write_text("".join(json.dumps(row(kind, rng)) + "\n" for _ in range(40)))
    task = "language" if kind in ("text", "prompts", "chats") else kind
    config = gpt2_jax.get_config("auto")
    named = {"model.source": str(model), "data.train": str(data), "task.kind": task}
    config.update_from_flattened_dict(SETTINGS | named | own)
    with watched_steps() as seen:
        gpt2_jax.finetune(config, run)
    if len(seen["batches"]) != STEPS:
        sys.exit(f"{name}: {len(seen['batches'])} of {STEPS} calls of the step were recognized.")
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    losses = {
        f"{key} at {line['step']}": value
        for line in lines
        for key, value in line.items()
        if key.endswith("loss")
    }
    return seen | {"losses": losses}


def record(checkout: Path, only: str) -> dict[str, dict]:
    sys.path.insert(0, str(checkout))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        os.environ.update(JAX_PLATFORMS="cpu", GPT2_JAX_CACHE=folder, PYTHONPATH=str(checkout))
        os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # compiles sooner
        import gpt2_jax

        if not Path(gpt2_jax.__file__).is_relative_to(checkout):
            sys.exit(f"{checkout} is no checkout of gpt2_jax.")
        write_model(model := Path(folder, "model"))
        return {name: trained(name, model) for name in CASES if only in name}


def differences(old: dict, new: dict) -> Iterator[str]:
    """Yields each way in which a case's new record falls short of its old one."""
    if old["batches"] != new["batches"]:
        yield "the batches differ"
    for key in sorted({*old["losses"], *new["losses"]}):
        before, after = old["losses"].get(key), new["losses"].get(key)
        if before is None or after is None or not abs(before - after) <= TOLERANCE:
            yield f"{key} was {before} and is {after}"
    if new["memory"] > old["memory"]:
        yield f"the step took {old['memory']:,} bytes and takes {new['memory']:,}"


def compare(old: dict[str, dict], new: dict[str, dict]) -> bool:
    """Prints a line for each case, and returns whether there are some and all agree."""
    found = {
        name: list(differences(old[name], new[name]))
        if name in old and name in new
        else ["only one side has it"]
        for name in old | new
    }
    for name, faults in found.items():
        print(f"{name}: {'; '.join(faults) or 'agrees'}")
    return bool(found) and not any(found.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    recording = commands.add_parser("record")
    recording.add_argument("checkout", type=Path)
    recording.add_argument("--only", default="", help="the cases whose names hold this")
    commands.add_parser("compare").add_argument("records", type=Path, nargs=2)
    args = parser.parse_args()
    if args.command == "compare":
        return int(not compare(*(json.loads(file.read_text()) for file in args.records)))
    print(json.dumps(record(args.checkout.resolve(), args.only), indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
