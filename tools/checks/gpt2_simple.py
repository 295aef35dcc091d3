"""Takes a model that was fine-tuned here to transformers, and to gpt-2-simple and back.

  python -m venv simple && simple/bin/pip install gpt-2-simple
  python -m tools.checks.gpt2_simple --text=poems.txt --simple_python=simple/bin/python

Run it where gpt2_jax is installed with its `oracles` extra. The text needs over 1,024 tokens.
On a CPU it takes some minutes and 8 GiB.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

PROMPT = "Alan Turing theorized that computers would one day become"
NEW_TOKENS = 20
TOLERANCE = 1e-3


def in_gpt2_simple(text: str, ids: list[int]) -> None:
    """Runs in gpt-2-simple's own environment, in the scratch folder."""
    import gpt_2_simple as gpt2
    import tensorflow as tf
    from gpt_2_simple.src import model

    def logits(session: "tf.compat.v1.Session") -> np.ndarray:
        hparams = model.default_hparams()
        hparams.override_from_dict(json.loads(Path("models/ours/hparams.json").read_text()))
        return session.run(model.model(hparams, tf.constant([ids]), reuse=True)["logits"])[0]

    session = gpt2.start_tf_sess()
    gpt2.load_gpt2(session, model_name="ours")
    before = logits(session)
    [sample] = gpt2.generate(
        session, model_name="ours", prefix=PROMPT, length=NEW_TOKENS, top_k=1, return_as_list=True
    )
    session = gpt2.reset_session(session)
    gpt2.finetune(session, text, steps=2, model_name="ours", accumulate_gradients=1)
    np.savez("simple.npz", before=before, after=logits(session), sample=sample)


def in_transformers(folder: Path, ids: list[int]) -> np.ndarray:
    import torch
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        return network(torch.tensor([ids])).logits[0].numpy()


def compare(what: str, one: np.ndarray, other: np.ndarray, same: bool = True) -> bool:
    distance = float(np.abs(np.asarray(one) - other).max())
    print(f"{what}: logits differ by at most {distance:.2g}", flush=True)
    return distance < TOLERANCE if same else distance > 100 * TOLERANCE


def check(text: Path, simple_python: str, scratch: Path) -> bool:
    import gpt2_jax

    config = gpt2_jax.get_config("124m")
    config.data.update(train=str(text), seq_len=128, validation_fraction=0.0)
    config.train.update(steps=5, batch_size=2, sample_every=0)
    gpt2_jax.finetune(config, workdir=scratch / "run")
    model = gpt2_jax.load(scratch / "run", compute="float32")
    ids = [int(i) for i in model.encode(PROMPT)]
    ours = model.logits(ids)
    [sample] = model.generate(PROMPT, max_new_tokens=NEW_TOKENS, temperature=0)
    model.save(scratch / "huggingface", format="huggingface")
    model.save(scratch / "models" / "ours", format="openai")
    del model

    command = [simple_python, "-m", "tools.checks.gpt2_simple", f"--text={text}", f"--ids={ids}"]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run(command, cwd=scratch, env=env, stdout=sys.stderr, check=True)
    theirs = np.load(scratch / "simple.npz")
    run, archive = scratch / "checkpoint" / "run1", scratch / "checkpoint_run1.tar"
    with tarfile.open(archive, "w") as tar:  # as its copy_checkpoint_to_gdrive does
        tar.add(run, "checkpoint/run1")

    print(f"Greedy here:            {sample!r}\nGreedy in gpt-2-simple: {str(theirs['sample'])!r}")
    results = [
        sample == theirs["sample"],
        compare("Tuned here, and 124M", ours, gpt2_jax.load("124M").logits(ids), same=False),
        compare("Our export in transformers", ours, in_transformers(scratch / "huggingface", ids)),
        compare("Our export in gpt-2-simple", ours, theirs["before"]),
        compare("Before and after it trains", theirs["before"], theirs["after"], same=False),
        compare("Its run, loaded here", gpt2_jax.load(run).logits(ids), theirs["after"]),
        compare("Its .tar, loaded here", gpt2_jax.load(archive).logits(ids), theirs["after"]),
    ]
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--text", type=Path, required=True, help="what to train on")
    parser.add_argument("--simple_python", default=sys.executable, help="has gpt-2-simple")
    parser.add_argument("--ids", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.ids:
        in_gpt2_simple(str(arguments.text), arguments.ids)
        return
    with tempfile.TemporaryDirectory() as scratch:
        python = os.path.abspath(arguments.simple_python)
        passed = check(arguments.text.resolve(), python, Path(scratch))
    print("Passed." if passed else "FAILED.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
