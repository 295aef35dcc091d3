"""What we rely on and Orbax does not promise. A failure here means it moved."""

import errno
import logging
import os
import re
import sys
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore
from etils import epath

from gpt2_jax import UserError
from gpt2_jax.checkpoint import checkpoint, orbax_io

ITEMS = {"weights": {"a/b": np.arange(6.0, dtype="f4")}, "optimizer": {"c": np.ones(1, "f4")}}


def save(folder, **options):
    items = {item: {k: jnp.asarray(x) for k, x in own.items()} for item, own in ITEMS.items()}
    checkpoint.start_save(epath.Path(folder), items, {}, **options)()
    return epath.Path(folder)


@pytest.mark.parametrize("in_pieces", [False, True])
def test_the_names_of_its_files(tmp_path, monkeypatch, in_pieces):
    renamed, rename = {}, os.rename
    monkeypatch.setattr(os, "rename", lambda a, b: (renamed.update({b: a}), rename(a, b)))
    folder = save(tmp_path / "7", in_pieces=in_pieces)
    assert checkpoint.is_ours(folder), f"add to OWN_FILES, or none is pruned: {os.listdir(folder)}"
    assert re.fullmatch("7" + orbax_io.UNFINISHED, os.path.basename(renamed[str(folder)]))
    np.testing.assert_equal(checkpoint.read(folder, "weights", "a/b"), ITEMS["weights"]["a/b"])


def test_deferred_arrays_are_made_one_at_a_time_and_not_copied(tmp_path, monkeypatch):
    made, copies, keep = [], [], orbax_io._Uncopied.__deepcopy__
    monkeypatch.setattr(
        orbax_io._Uncopied, "__deepcopy__", lambda x, memo: copies.append(1) or keep(x, memo)
    )

    def make():
        assert sum(ref() is not None for ref in made) <= 1, "Orbax now holds them all"
        made.append(weakref.ref(array := np.full(3, len(made))))
        return array

    arrays = {name: orbax_io.Deferred(make) for name in "abcd"}
    orbax_io.save_one_by_one(epath.Path(tmp_path / "item"), arrays)
    assert len(copies) == 4, "Orbax no longer copies by deepcopy, so _Uncopied saves nothing"
    found = orbax_io.restore(epath.Path(tmp_path / "item"), dict.fromkeys(arrays))
    assert sorted(x[0] for x in found.values()) == [0, 1, 2, 3]


def test_the_text_of_its_errors(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    store = tensorstore.KvStore.open(f"file://{tmp_path}/").result()
    with pytest.raises(ValueError) as caught:
        store.read("loop").result()
    assert orbax_io.system_failure(caught.value) == os.strerror(errno.ELOOP)
    with pytest.raises(Exception) as caught:
        orbax_io.restore(epath.Path(tmp_path / "absent"), {"a": None})
    assert not orbax_io.system_failure(caught.value)


@pytest.mark.parametrize("name", ["a[1]", "a[", "a\\b", os.fsdecode(b"caf\xe9")])
def test_a_path_that_it_misreads_is_refused(tmp_path, name):
    with pytest.raises(UserError, match="Choose another folder") as caught:
        save(tmp_path / name / "1")
    assert str(caught.value).encode() and not os.listdir(tmp_path)


def test_every_other_sign_works(tmp_path):
    folder = save(tmp_path / " !\"#$%20&'()*+,-.:;<=>?@]^_`{|}~é日本\t" / "1")
    checkpoint.verify(folder)
    checkpoint.verify(folder.rename(tmp_path / "[moved]"))


def test_a_save_and_a_restore_leave_the_hook_and_the_loggers_as_they_were(tmp_path, monkeypatch):
    def state():
        return sys.unraisablehook, [logging.getLogger(x).filters[:] for x in ("absl", "asyncio")]

    monkeypatch.setattr(orbax_io, "_quiet", orbax_io._Quiet())  # as before any failure
    monkeypatch.setattr(sys, "unraisablehook", print)
    for name in ("absl", "asyncio"):
        monkeypatch.setattr(logging.getLogger(name), "filters", [])
    checkpoint.verify(save(tmp_path / "1"))
    assert state() == (print, [[], []])
    with pytest.raises(Exception, match="absent"):
        orbax_io.restore(epath.Path(tmp_path / "absent"), {"a": None})
    assert state()[0] is not print, "abandoned coroutines may still be collected"
