import dataclasses
import filecmp
import json
import shutil
import subprocess
import sys
import tarfile

import ml_dtypes
import numpy as np
import pytest

from gpt2_jax.model.config import ModelConfig
from gpt2_jax.weights import releases
from gpt2_jax.weights.export import export
from gpt2_jax.weights.formats import bundle
from gpt2_jax.weights.resolve import resolve
from tests.support import oracle
from tests.weights.models import (
    HTML,
    LFS_POINTER,
    SHAPE,
    assert_identical,
    assert_refused,
    edit_json,
    flip_byte,
    random_tensors,
    source_of,
    tensors_of,
    write_vocabulary,
)

DATA, INDEX = "model.ckpt.data-00000-of-00001", "model.ckpt.index"


def stored(tensors):
    return {f"model/{name}": t[None] if name.endswith("/w") else t for name, t in tensors.items()}


def write_checkpoint(prefix, tensors):
    bundle.write(prefix, {name: t.shape for name, t in tensors.items()}, tensors.get)


@pytest.fixture
def model(tmp_path):
    export(source_of(random_tensors()), tmp_path / "model", "openai")
    return tmp_path / "model"


@pytest.fixture
def run(model):
    """As gpt-2-simple leaves it. Each checkpoint's seed is its step."""
    for file in (DATA, INDEX, "checkpoint"):
        (model / file).unlink()
    for step in (900, 1000):
        write_checkpoint(model / f"model-{step}", stored(random_tensors(seed=step)))
    (model / "counter").write_text("1000\n")
    (model / "._model-2000.index").write_bytes(b"left by macOS")
    return model


@pytest.mark.slow
def test_the_released_124m_comes_back_from_orbax_byte_for_byte(shared, tmp_path):
    released, middle, back = (tmp_path / name for name in ("released", "middle", "back"))
    script = shared / "rebuild_openai_checkpoint.py"
    subprocess.run([sys.executable, script, "124M", released], check=True)
    export(resolve(released), middle, "orbax")
    export(resolve(middle), back, "openai")
    for file in (DATA, INDEX, "checkpoint", "encoder.json", "vocab.bpe"):
        assert filecmp.cmp(released / file, back / file, shallow=False), file
    assert json.loads((back / "hparams.json").read_text()) == json.loads(
        (released / "hparams.json").read_text()
    )
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("size", ["124M", "355M"])
def test_the_released_shapes_are_those_of_the_size_names(shared, size):
    hparams = json.loads((shared / "checkpoints" / size / "hparams.json").read_text())
    assert resolve(size).shape == ModelConfig(**hparams)


@pytest.mark.slow
def test_tensorflow_reads_every_tensor_that_we_write(model):
    tf = oracle("tensorflow")
    reader = tf.train.load_checkpoint(tf.train.latest_checkpoint(model))
    found = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    assert_identical(found, stored(random_tensors()))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.slow
def test_we_read_a_run_of_tensorflow_with_slots_and_shards(tmp_path, dtype):
    tf = oracle("tensorflow").compat.v1
    shape = dataclasses.replace(SHAPE, n_layer=2)
    tensors = random_tensors(shape, dtype)
    with tf.Graph().as_default():
        weights = []
        for i, (name, tensor) in enumerate(stored(tensors).items()):
            with tf.device(f"/cpu:{i % 3}"):  # a sharded saver writes a file for each device
                weights.append(tf.get_variable(name, initializer=tf.constant(tensor)))
        step = tf.train.get_or_create_global_step()
        tf.train.AdamOptimizer().apply_gradients([(tf.ones_like(w), w) for w in weights], step)
        with tf.Session(config=tf.ConfigProto(device_count={"CPU": 3})) as session:
            session.run(tf.global_variables_initializer())
            saved = tf.train.Saver(sharded=True).save(session, str(tmp_path / "model.ckpt"), 70)
    assert len(list(tmp_path.glob("*.data-*"))) >= 3
    assert {"model/wte/Adam_1", "global_step"} <= dict(tf.train.list_variables(saved)).keys()
    (tmp_path / "hparams.json").write_text('{"n_head": 2}')
    write_vocabulary(tmp_path)
    assert resolve(tmp_path).shape == shape
    assert_identical(tensors_of(tmp_path), tensors)
    lost = sorted(tmp_path.glob("*.data-*"))[-1]
    lost.unlink()
    assert_refused(tmp_path, lost.name, "missing")


@pytest.mark.parametrize(
    ("pointer", "step", "noticed"),
    [
        (None, 1000, True),
        ('model_checkpoint_path: "model-900"\n', 900, False),
        ('model_checkpoint_path: "/content/checkpoint/run1/model-900"\n', 900, False),
        ('\ufeffmodel_checkpoint_path: "C:\\\\runs\\\\model-900"\r\n', 900, False),
        ('model_checkpoint_path: "gs://bucket/model-5000"\n', 1000, True),
        ('model_checkpoint_path: "model-900"\rall_model_checkpoint_paths: "x"\r', 900, False),
        ("", 1000, True),
    ],
)
def test_the_newest_checkpoint_is_read(run, capsys, pointer, step, noticed):
    if pointer is not None:
        (run / "checkpoint").write_bytes(pointer.encode())
    assert_identical(tensors_of(run), random_tensors(seed=step))
    assert ("Using model-1000" in capsys.readouterr().err) == noticed


@pytest.mark.parametrize("suffix", ["", ".index", ".data-00000-of-00001"])
def test_a_checkpoint_can_be_named(run, suffix):
    assert_identical(tensors_of(run / f"model-900{suffix}"), random_tensors(seed=900))


def test_two_checkpoints_of_one_step_must_be_chosen_from(run):
    write_checkpoint(run / "other-1000", stored(random_tensors()))
    assert_refused(run, "model-1000, other-1000")


def test_an_archive_is_read_without_unpacking(run, tmp_path):
    path = tmp_path / "checkpoint_run1.tar"
    with tarfile.open(path, "w") as archive:
        archive.add(run, "checkpoint/run1")
        archive.add(run / "counter", "../outside")
    shutil.rmtree(run)
    assert_identical(tensors_of(path), random_tensors(seed=1000))
    assert resolve(path).tokenizer().encode("the") == [257]
    assert list(tmp_path.iterdir()) == [path]
    assert not (tmp_path.parent / "outside").exists()
    path.write_bytes(path.read_bytes()[:60_000])
    assert_refused(path, path, "cut short")
    path.write_bytes(HTML)
    assert_refused(path, path, "HTML page")


def test_an_archive_of_two_runs_is_refused(run, tmp_path):
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        archive.add(run, "run1")
        archive.add(run, "run2")
    assert_refused(tmp_path / "all.tar", "2 folders", "Unpack")


def test_without_hparams_the_heads_are_asked_for(model):
    (model / "hparams.json").unlink()
    assert_refused(model, "n_head", "hparams.json")


def test_without_hparams_a_released_width_gives_the_heads(tmp_path, capsys):
    shape = ModelConfig(n_layer=1, n_head=12, n_embd=768, n_ctx=4, n_vocab=5)
    write_checkpoint(tmp_path / "model-1", stored(random_tensors(shape)))
    assert resolve(tmp_path).shape == shape
    assert "does not state n_head. Using 12" in capsys.readouterr().err
    assert_refused(tmp_path, "no vocabulary", "encoder.json and vocab.bpe")


@pytest.mark.parametrize("rows", releases.GPT2_ROWS)
@pytest.mark.slow
def test_without_a_vocabulary_gpt2s_is_used_if_it_fits(shared, tmp_path, capsys, rows):
    shape = dataclasses.replace(SHAPE, n_layer=1, n_vocab=rows)
    write_checkpoint(tmp_path / "model-1", stored(random_tensors(shape)))
    (tmp_path / "hparams.json").write_text('{"n_head": 2}')
    assert resolve(tmp_path).tokenizer().encode("hello world") == [31373, 995]
    assert "Using GPT-2's" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_hparams_may_be_saved_by_any_editor(model, encoding):
    path = model / "hparams.json"
    edit_json(path, n_head="2", n_layer=11.0)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert resolve(model).shape == SHAPE


@pytest.mark.parametrize("file", [DATA, INDEX, "hparams.json"])
@pytest.mark.parametrize(
    ("content", "cause"), [(HTML, "HTML page"), (LFS_POINTER, "LFS pointer"), (b"", "is empty")]
)
def test_a_failed_download_is_named(model, file, content, cause):
    (model / file).write_bytes(content)
    assert_refused(model, model / file, cause)


@pytest.mark.parametrize("file", [DATA, INDEX])
def test_a_damaged_file_is_named(model, file):
    flip_byte(model / file, 1000)
    assert_refused(model, model / file, "checksum")
    (model / file).write_bytes((model / file).read_bytes()[:2000])
    assert_refused(model, model / file, "cut short")


@pytest.mark.parametrize("file", [DATA, INDEX, "encoder.json", "vocab.bpe"])
def test_a_missing_file_is_named(model, file):
    (model / file).unlink()
    assert_refused(model, file, "again")


def test_a_damaged_vocabulary_is_named_by_its_own_path(model):
    (model / "encoder.json").write_bytes(HTML)
    assert_refused(model, model / "encoder.json")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model/h3/ln_1/g": None}, "lacks the tensor model/h3/ln_1/g"),
        ({"model/wte": None}, "lacks the matrix model/wte"),
        ({"model/h3/ln_1/g": np.ones(9)}, "model/h3/ln_1/g has the shape [9]"),
        ({"model/h3/attn/gate/w": np.ones(9)}, "holds the tensor model/h3/attn/gate/w"),
        ({"model/h99999999/ln_1/g": np.ones(8)}, "n_layer of 100,000,000"),
    ],
)
def test_other_tensors_than_gpt2s_are_refused(model, change, words):
    tensors = stored(random_tensors()) | change
    write_checkpoint(model / "model.ckpt", {k: v for k, v in tensors.items() if v is not None})
    assert_refused(model, model / INDEX, words)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"n_layer": 10}, "holds the tensor model/h10"),
        ({"n_ctx": 32}, "model/wpe has the shape [16, 8]"),
        ({"n_head": 3}, "does not divide"),
        ({"n_head": True}, "n_head is True"),
        ({"n_layer": 10**12}, "n_layer is 1000000000000"),
    ],
)
def test_wrong_hparams_are_refused(model, change, words):
    edit_json(model / "hparams.json", **change)
    assert_refused(model, "hparams.json", words)


def test_a_vocabulary_larger_than_the_embedding_is_refused(tmp_path):
    shape = dataclasses.replace(SHAPE, n_vocab=200)
    write_checkpoint(tmp_path / "model-1", stored(random_tensors(shape)))
    (tmp_path / "hparams.json").write_text('{"n_head": 2}')
    write_vocabulary(tmp_path)
    assert_refused(tmp_path, tmp_path, "259 tokens", "200 rows")
