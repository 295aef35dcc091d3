import json
import math
import shutil

import jax
import numpy as np
import pytest

from gpt2_jax.errors import UserError
from gpt2_jax.evaluation import reference
from gpt2_jax.weights.resolve import resolve
from tests import runs, tiny
from tests.data.helpers import json_lines, write
from tests.support import oracle

pytestmark = pytest.mark.slow

PAIRS = [
    {
        "prompt": runs.words(i, 1 + i % 3) + ":",
        "chosen": " " + runs.words(100 + i, 1 + i % 2),
        "rejected": " " + runs.words(200 + i, 1 + i % 3).upper(),
    }
    for i in range(30)
]
DPO = {"task.kind": "prefer", "task.beta": 0.2, "seq_len": 32, "batch_size": 6, "dropout": 0.0}
DPO |= {"optimizer.name": "adamw", "learning_rate": 1e-3, "warmup_steps": 0, "save_every": 0}


def in_trl(folder, work, rows, lm_weight):
    """What it logs at each of ten updates on all of `rows`."""
    trl, transformers, datasets = map(oracle, ("trl", "transformers", "datasets"))
    options = trl.DPOConfig(
        output_dir=str(work),
        beta=0.2,
        loss_type=["sigmoid", "sft"],
        loss_weights=[1.0, lm_weight],
        max_steps=10,
        per_device_train_batch_size=len(rows),
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
    )
    model, frozen = (transformers.AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    data = datasets.Dataset.from_list(rows)
    trainer = trl.DPOTrainer(model, frozen, options, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    return trainer.state.log_history[:10]


@pytest.mark.parametrize(
    ("lm_weight", "devices", "changes"),
    [
        (0.0, 1, {"packing": False, "micro_batch_size": 4}),
        (0.5, 2, {"packing": True, "micro_batch_size": 1, "memory.step": "layerwise"}),
    ],
)
def test_ten_updates_give_trls_losses(lm_weight, devices, changes, small, tmp_path, monkeypatch):
    some = jax.devices()[:devices]
    for name in ("devices", "local_devices"):
        monkeypatch.setattr(jax, name, lambda *args, **options: some)
    rows = PAIRS[:6]
    files = {
        "corpus": str(write(tmp_path / "pairs.jsonl", json_lines(rows))),
        "data.validation": str(write(tmp_path / "again.jsonl", json_lines(rows[::-1]))),
    }
    own = {"steps": 10, "lm_weight": lm_weight, "eval_every": 3, "eval_sequences": 6}
    small.call(tmp_path / "run", DPO | files | own | changes)
    theirs, ours = (
        in_trl(small.model, tmp_path / "trl", rows, lm_weight),
        runs.rows(tmp_path / "run"),
    )
    losses = [row["loss"] for row in theirs]
    np.testing.assert_allclose(runs.losses(tmp_path / "run"), losses, atol=1e-3, rtol=0)
    assert losses[-1] < losses[0] - 0.3
    names = {"margin": "margins", "accuracy": "accuracies", "chosen_reward": "chosen"}
    for name, their_name in names.items():  # trl measures before an update, and we after it
        wanted = theirs[3][f"rewards/{their_name}"]
        assert ours[2][f"val_{name}"] == pytest.approx(wanted, abs=1e-3)
        assert ours[0][f"start_val_{name}"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_run_resumes_exactly_and_scores_only_with_its_first_weights(
    rank, small, tmp_path, one_device, monkeypatch, capsys
):
    monkeypatch.setattr(reference, "BLOCK", 8)
    model = shutil.copytree(small.model, tmp_path / "model")
    whole, run, backup = (tmp_path / name for name in ("whole", "run", "backup"))
    settings = DPO | {
        "source": str(model),
        "corpus": str(write(tmp_path / "pairs.jsonl", json_lines(PAIRS))),
        "validation_fraction": 0.2,
        "eval_every": 2,
        "lora.rank": rank,
    }

    def scores_to_reach(steps):
        capsys.readouterr()
        small.call(run, settings | {"steps": steps, "backup_dir": str(backup)})
        return "Scoring with the starting model" in capsys.readouterr().err

    small.call(whole, settings | {"steps": 8, "sample_every": 8 * (not rank)})
    assert rank or "--- Held-out prompt ---" in capsys.readouterr().out
    first, *_, last = runs.rows(whole)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert last["val_margin"] > 0 and last["val_accuracy"] > 0.5
    assert resolve(str(whole)).template == {"row": "[[{prompt}]]{chosen}"}
    assert scores_to_reach(2)
    assert scores_to_reach(4)  # the pairs that two updates did not reach
    shutil.rmtree(run)
    assert not scores_to_reach(6)
    for home in (run, backup):
        runs.flip_byte(home / "extras" / reference.FILE)
    model.rename(tmp_path / "moved")
    small.export(model, {name: 2 * x for name, x in tiny.tensors(runs.SHAPE).items()})
    with pytest.raises(UserError, match="has changed|does not have the weights"):
        scores_to_reach(8)
    shutil.rmtree(model)
    with pytest.raises(UserError, match="needs its starting model|their base"):
        scores_to_reach(8)
    (tmp_path / "moved").rename(model)
    assert scores_to_reach(8)
    runs.assert_same_run(whole, run)
    kept = [json.loads((x / "extras" / reference.FILE).read_text()) for x in (whole, run, backup)]
    assert kept[0]["scores"] == kept[1]["scores"] == kept[2]["scores"]
