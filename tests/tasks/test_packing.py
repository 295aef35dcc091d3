import csv
import dataclasses
import io
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2_jax import config as config_lib
from gpt2_jax.data.dataset import open_dataset
from gpt2_jax.model.hardware import Hardware
from gpt2_jax.planning import candidates, targets
from gpt2_jax.planning.workload import Workload
from gpt2_jax.step import steps
from gpt2_jax.tasks import packing
from gpt2_jax.weights.resolve import resolve
from tests import tiny


@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 20), st.integers(0, 30), st.data())
def test_every_sequence_gets_a_place_of_its_own_within_the_planned_passes(
    sequences, micro, longest, spare, data
):
    example = st.lists(st.integers(1, longest), min_size=1, max_size=sequences)
    sizes = data.draw(st.lists(example, min_size=1, max_size=40))
    rows, length = micro * sequences, longest + spare
    passes = packing.packed(sizes, rows, length)
    assert len(passes) <= -(-len(sizes) // (rows * (length // longest) // sequences))
    for places in passes:
        taken = np.zeros((rows, length + longest), int)
        for example, sequence, row, start in places:
            taken[row, start : start + sizes[example][sequence]] += 1
        assert taken.max() == 1 and not taken[:, length:].any()
        assert len(places) == sum(len(sizes[i]) for i in {place.example for place in places})
    placed = sorted(place[:2] for places in passes for place in places)
    assert placed == [(i, j) for i, own in enumerate(sizes) for j in range(len(own))]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["e2e", "ten tokens"])
def test_little_of_an_update_is_padding(kind, shared, tmp_path, one_device):
    changes = {"data.train": tmp_path / "rows.csv", "train.batch_size": 64, "data.examples": True}
    if kind == "e2e":
        with zipfile.ZipFile(shared / "data/e2e/e2e-dataset.zip") as archive:
            name = next(name for name in archive.namelist() if name.endswith("/trainset.csv"))
            rows = list(csv.reader(io.TextIOWrapper(archive.open(name), "utf-8")))[::8]
        changes |= {"data.prompt_column": "mr", "data.column": "ref"}
    else:
        rows = [["text"], *([f"One {i} three four five six seven eight nine"] for i in range(300))]
    with open(tmp_path / "rows.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    config, source = (
        config_lib.checked(tiny.fixed_config("124m", changes)),
        resolve("124M"),
    )
    dataset = open_dataset(config.data, source.tokenizer())
    workload = Workload.of(config, dataset, source.tokenizer())
    for platform in ("cpu", "gpu"):
        target = dataclasses.replace(
            targets.present(), hardware=Hardware(platform, "T4", "float16")
        )
        recipe = candidates.candidates(config, source.shape, target, workload)[0]
        batches = [steps.device_batch(recipe, dataset.train, step) for step in range(1, 41)]
        computed = (
            sum(int(batch.microbatches) for batch in batches)
            * recipe.microbatch_rows
            * recipe.seq_len
        )
        real = sum(np.count_nonzero(batch.tokens.segments) for batch in batches)
        assert 0.85 < real / computed <= 1
