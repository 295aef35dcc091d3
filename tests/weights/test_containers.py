"""PyTorch's and Flax's files, whole, damaged and hostile."""

import io
import os
import pickle
import random
import tracemalloc
import zipfile

import flax.serialization
import ml_dtypes
import numpy as np
import pytest

from gpt2_jax.errors import Damaged, UserError
from gpt2_jax.weights.containers import flax_file, torch_file, unpickler
from gpt2_jax.weights.files import File
from tests.support import oracle
from tests.weights.models import HTML, LFS_POINTER, assert_identical, flip_byte
from tools.checks import fuzz_weights


def zipped(pickled, storage=b""):
    result = io.BytesIO()
    with zipfile.ZipFile(result, "w") as archive:
        archive.writestr("model/data.pkl", pickled)
        archive.writestr("model/data/0", storage)
    return result.getvalue()


def opcodes(value):
    return pickle.dumps(value, 2)[2:-1]


def one_tensor(offset, dims, strides, count=6):
    storage = b"(" + opcodes("storage") + b"ctorch\nFloatStorage\n"
    storage += b"".join(map(opcodes, ["0", "cpu", count])) + b"tQ"
    arguments = storage + b"".join(map(opcodes, [offset, dims, strides]))
    pickled = b"}" + opcodes("x") + b"ctorch._utils\n_rebuild_tensor\n(" + arguments + b"tRs."
    return zipped(pickled, np.arange(6, dtype="<f4").tobytes())


def arrays(path, container=torch_file):
    return {name: tensor.read() for name, tensor in container.index(File.at(path)).items()}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "weights.bin"


@pytest.mark.slow
@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("is_zip", [True, False])
def test_we_read_what_pytorch_saves(file, is_zip, protocol):
    torch = oracle("torch")
    base = torch.arange(60.0).reshape(3, 4, 5) / 7
    saved = torch.nn.Linear(2, 3).state_dict(keep_vars=True)
    saved.update(base=base, again=base, turned=base.permute(2, 0, 1), part=base[1:, ::2, 3])
    saved.update(scalar=base[1, 1, 1], half=base.half(), brain=base.bfloat16()[2].T)
    torch.save(saved, file, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    expected = {
        name: tensor.detach().float().numpy().astype(str(tensor.dtype).removeprefix("torch."))
        for name, tensor in saved.items()
    }
    assert_identical(arrays(file), expected)
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(Damaged, match="cut short"):
        torch_file.index(File.at(file))


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("wrap", [zipped, bytes])
def test_a_pickle_that_would_run_code_is_refused_by_name(file, tmp_path, wrap, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    pickled = pickle.dumps(MakesAFolder(), protocol)
    file.write_bytes(wrap(pickled))
    with pytest.raises(UserError, match=r"names \w+\.mkdir.*nothing was run"):
        arrays(file)
    assert not (tmp_path / "ran").exists()
    pickle.loads(pickled)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name",
    ["builtins.getattr", "torch.load", "torch.storage._load_from_bytes", "numpy.dtype", "this.s"],
)
@pytest.mark.parametrize("opcode", [b"c", b"(i"])
def test_every_other_global_is_refused_by_name(file, opcode, name):
    file.write_bytes(zipped(opcode + "{}\n{}\n.".format(*name.rsplit(".", 1)).encode()))
    with pytest.raises(UserError, match=f"names {name},"):
        arrays(file)


def test_an_ordered_dict_as_python_2_wrote_it(file):
    file.write_bytes(zipped(b"ccollections\nOrderedDict\n]](U\x01aK\x07ea\x85R."))
    assert torch_file.load(File.at(file)) == {"a": 7}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (zipped(b"Nr\xff\xff\xff\x7f."), "other than tensors"),  # a memo index of 2**31
        (zipped(b"B\xff\xff\xff\xff."), "cut short"),  # a length of 4 GiB
        (zipped(b"})" + b"\x85" * 20_000 + b"Ns."), "has a key"),  # hashing it would recurse
        (zipped(b"})" + b"q\x00h\x00\x86" * 99 + b"Ns."), "has a key"),  # or take 2**99 steps
        (zipped(b"\x82\x01."), "opcode EXT1"),
        (zipped(b"ctorch\nFloatStorage\n)R."), "does not describe"),
        (one_tensor(0, (2**40,), (0,)), "within its storage"),
        (one_tensor(1, (2, 3), (3, 1)), "within its storage"),
        (one_tensor(0, (2, 3), (-3, 1)), "does not describe"),
        (one_tensor(0, (2**40,), (1,), count=2**40), "cut short"),
        (pickle.dumps({}), "torch.save did not write"),
        (HTML, "HTML page"),
        (LFS_POINTER, "LFS pointer"),
        (b"", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_file_gets_a_message(file, content, words):
    file.write_bytes(content)
    with pytest.raises(UserError, match=words):
        arrays(file)


@pytest.mark.parametrize(
    ("limit", "words"), [("MAX_BYTES", "pickle of more than"), ("MAX_OPERATIONS", "operations")]
)
def test_the_limits(file, monkeypatch, limit, words):
    file.write_bytes(one_tensor(1, (2, 2), (1, 3)))
    assert arrays(file)["x"].tolist() == [[1, 4], [2, 5]]
    monkeypatch.setattr(unpickler, limit, 10)
    with pytest.raises(Damaged, match=words):
        arrays(file)


def test_a_flipped_bit_in_a_zipped_tensor_is_seen(file):
    file.write_bytes(one_tensor(0, (6,), (1,)))
    flip_byte(file, file.read_bytes().index(np.float32(5).tobytes()))
    with pytest.raises(Damaged, match="checksum"):
        arrays(file)


def test_we_read_what_flax_saves(file):
    # These sizes meet each of msgpack's headers for an extension and for bytes.
    dtypes = [np.float32, np.float16, ml_dtypes.bfloat16]
    saved = {
        f"{n}{np.dtype(dtype).name}": np.linspace(0, 1, n).astype(dtype)
        for n in (1, 2, 100, 20_000)
        for dtype in dtypes
    }
    file.write_bytes(flax.serialization.msgpack_serialize({"h": {"0": saved}}))
    assert_identical(arrays(file, flax_file), {f"h.0.{name}": x for name, x in saved.items()})
    for damaged in (file.read_bytes()[:-1], b"\x81\xa1a" * 5000, b"\xdf\xff\xff\xff\xff"):
        file.write_bytes(damaged)
        with pytest.raises(Damaged):
            flax_file.index(File.at(file))


@pytest.mark.slow
def test_a_sample_of_the_fuzzers_inputs(tmp_path):
    oracle("torch")
    fuzz_weights.write_seeds(tmp_path)
    seeds, rng = sorted(tmp_path.iterdir()), random.Random(0)
    tracemalloc.start()
    try:
        paths = (fuzz_weights.next_input(seeds, rng, tmp_path) for _ in range(500))
        assert set(map(fuzz_weights.outcome, paths)) == {"read", "refused"}
    finally:
        tracemalloc.stop()
