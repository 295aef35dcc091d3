"""Checks that lm-evaluation-harness gets from the server the LAMBADA result of `evaluate`.

python -m tools.checks.harness lambada_test.jsonl [--passages=200] [--lm_eval=ITS_PROGRAM]

The harness (pip install 'lm_eval[api]' transformers) may be in an environment of its own.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tools import served

MODEL = "openai-community/gpt2"
# The harness's lambada_openai, but for a local file. JSON is YAML too.
TASK = {
    "task": "lambada_local",
    "dataset_path": "json",
    "output_type": "loglikelihood",
    "test_split": "test",
    "doc_to_text": "{{text.split(' ')[:-1]|join(' ')}}",
    "doc_to_target": "{{' '+text.split(' ')[-1]}}",
    "metric_list": [
        {"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False},
        {"metric": "acc", "aggregation": "mean", "higher_is_better": True},
    ],
}


def by_harness(program: str, server: served.Server, data: Path) -> dict[str, float]:
    folder = data.parent
    files = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    (folder / "task.yaml").write_text(json.dumps(TASK | {"dataset_kwargs": files}))
    model = f"model={MODEL},base_url={server.url}/v1/completions,tokenizer_backend=huggingface"
    line = [program, "--model=local-completions", f"--model_args={model},max_length=1024"]
    line += [f"--tasks={folder / 'task.yaml'}", "--batch_size=4", f"--output_path={folder}"]
    subprocess.run(line, check=True, cwd=folder)
    (file,) = folder.rglob("results_*.json")
    found = json.loads(file.read_text())["results"][TASK["task"]]
    return {"accuracy": found["acc,none"], "perplexity": found["perplexity,none"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--passages", type=int, default=200)
    parser.add_argument("--lm_eval", default="lm_eval")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data, began = Path(scratch, "passages.jsonl"), time.perf_counter()
        data.write_bytes(b"\n".join(args.file.read_bytes().splitlines()[: args.passages]))
        with served.started(MODEL, "--compute=float32", "--batch_size=1") as server:
            print(f"The server was ready in {time.perf_counter() - began:.0f} s.", flush=True)
            theirs = by_harness(args.lm_eval, server, data)
        flags = [f"--model={MODEL}", f"--data={data}", "--task=lambada"]
        line = [sys.executable, "-m", "gpt2_jax", "evaluate", *flags]
        ours = json.loads(subprocess.check_output(line))
    for name, value in theirs.items():
        print(f"{name}: {value:.5f} by the harness, {ours[name]:.5f} by evaluate")
    sys.exit(not all(math.isclose(x, ours[name], rel_tol=1e-3) for name, x in theirs.items()))


if __name__ == "__main__":
    main()
