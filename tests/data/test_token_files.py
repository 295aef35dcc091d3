"""Files of ids, written by the programs that people use."""

import numpy as np
import pytest

from gpt2_jax.errors import UserError
from tests.data.helpers import byte_tokenizer, tokens_of, write
from tests.support import oracle

END = 256


def write_records(path, records, feature="text", compression=""):
    tf = oracle("tensorflow")
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for ids in records:
            value = tf.train.Feature(int64_list=tf.train.Int64List(value=ids))
            other = tf.train.Feature(bytes_list=tf.train.BytesList(value=[b"hash"]))
            features = tf.train.Features(feature={feature: value, "hash": other})
            writer.write(tf.train.Example(features=features).SerializeToString())
    return path


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([[1, 2], [], [0, 69_999, 128]], [1, 2, END, 0, 69_999, 128, END]),  # ConnorJL
        ([[1, 2, 3], [4, END, 5], [6, 7, 8]], [1, 2, 3, 4, END, 5, 6, 7, 8, END]),  # gpt-neo
        ([[1] * 1025, [2] * 1025], [1] * 1025 + [2] * 1025 + [END]),  # gpt-neo, one long book
    ],
)
@pytest.mark.parametrize(
    ("name", "compression"),
    [
        ("a.tfrecords", ""),
        ("a.tfrecord-00000-of-00001.gz", "GZIP"),
        ("a.TFRECORD", "GZIP"),
        ("a.tfrecords", "ZLIB"),
    ],
)
@pytest.mark.slow
def test_records_of_tensorflow(tmp_path, records, expected, name, compression):
    file = write_records(tmp_path / name, records, compression=compression)
    assert tokens_of(file, byte_tokenizer(70_000)) == expected


@pytest.mark.slow
def test_damage_anywhere_in_a_record_names_it(tmp_path):
    whole = write_records(tmp_path / "a.tfrecords", [[1, 2], [3, 4], [5, 6]]).read_bytes()
    size = len(whole) // 3
    for at in range(size + 1, 2 * size):
        flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        for content, reason in [(flipped, "checksum"), (whole[:at], "cut short")]:
            with pytest.raises(UserError, match=f"a.tfrecords, record 2 .*{reason}"):
                tokens_of(write(tmp_path / "a.tfrecords", content))


@pytest.mark.slow
def test_records_with_other_contents(tmp_path):
    with pytest.raises(UserError, match="record 1 has no int64 feature called text.*targets"):
        tokens_of(write_records(tmp_path / "a.tfrecords", [[1]], feature="targets"))
    with pytest.raises(UserError, match="record 2 holds the id -100"):
        tokens_of(write_records(tmp_path / "a.tfrecords", [[1], [-100]]))


def test_npz_as_gpt2_simple_writes_it(tmp_path):
    chunks = [np.stack([i, i + 1]) for i in range(12)]  # arr_10 must not come before arr_2
    np.savez_compressed(tmp_path / "a.npz", *chunks)
    assert tokens_of(tmp_path / "a.npz") == [i for chunk in chunks for i in [*chunk, END]]


def test_end_markers_spelled_as_text_are_kept_with_a_notice(tmp_path, gpt2, capsys):
    ids = [31373, 27, 91, 437, 1659, 5239, 91, 29]  # gpt-2-simple's "hello<|endoftext|>"
    np.savez_compressed(tmp_path / "a.npz", ids)
    assert tokens_of(tmp_path / "a.npz", gpt2) == [*ids, 50256]
    assert "a.npz spells <|endoftext|>" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([1, 257]), "id 257, outside the vocabulary of 257"),
        (np.array([1.0]), "float64"),
        (np.ones((2, 2), int), "shape"),
        (np.array([{"pickled": 1}]), "object"),
    ],
)
def test_bad_arrays(tmp_path, array, message):
    np.savez(tmp_path / "a.npz", [1], array)
    with pytest.raises(UserError, match=f"a.npz, arr_1 .*{message}"):
        tokens_of(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.npz", b"no archive", "damaged"),
        ("a.bin", b"\1\0\2", "multiple of 2"),
        ("a.bin", b"\1\0\xff\xff", "id 65535"),
        ("a.bin", np.array([20240520, 1, 9] + [0] * 254, "<i4").tobytes(), "counts 9 .* holds 2"),
        ("a.tfrecords", b"some text, not records", "record 1"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_files(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        tokens_of(write(tmp_path / name, content))
