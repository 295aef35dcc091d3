"""Reads and writes OpenAI's TensorFlow folders, and reads the runs of gpt-2-simple, nshepperd/gpt-2
and ConnorJL/GPT2.
"""

import contextlib
import functools
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from gpt2_jax import tokenizer as tokenizer_lib
from gpt2_jax.checkpoint import atomic
from gpt2_jax.errors import Damaged, UserError, notice
from gpt2_jax.model.config import ModelConfig, tensor_shapes
from gpt2_jax.tokenizer import Tokenizer
from gpt2_jax.tokenizer.base import MANIFEST
from gpt2_jax.weights import checks, files, format, releases
from gpt2_jax.weights.files import COPY_AGAIN, ModelFolder
from gpt2_jax.weights.formats import bundle, huggingface_heads
from gpt2_jax.weights.source import ReadTensor, Resolve, Source

PREFIX = "model.ckpt"
HPARAMS = "hparams.json"
POINTER = "checkpoint"
VOCABULARY = ("encoder.json", "vocab.bpe")
# A file of its own, because the original tools refuse a key of hparams.json that they do not know.
TEMPLATE = "dialogue_template.json"

_SCOPE = "model/"
_PART = re.compile(r"([^.].*)\.(?:index|meta|data-\d+-of-\d+)")
# An optimizer's slot is named after its weight: `model/wte/Adam_1`.
_SLOT = re.compile(r"(wte|wpe|.*/[wgb])[/_].+")


def prefix_of(file_name: str) -> str | None:
    """Returns a checkpoint's prefix, such as `model-500`, for the name of any of its files."""
    return match[1] if (match := _PART.fullmatch(file_name)) else None


def prefixes(folder: ModelFolder) -> set[str]:
    return set(filter(None, map(prefix_of, folder.files)))


def find(path: Path, _: Resolve) -> Source | None:
    """Returns the model in a folder or in gpt-2-simple's archive, or that of a checkpoint's prefix
    or file.

    It returns None for any other path.
    """
    if path.is_dir():
        folder = files.list_folder(path)
        return read(folder) if prefixes(folder) else None
    if path.is_file() and path.suffix.lower() == ".tar":
        return read(_run_in_archive(path))
    prefix = prefix_of(path.name) if path.is_file() else path.name
    if prefix and (path.is_file() or (path.parent / f"{prefix}{bundle.INDEX}").is_file()):
        return read(files.list_folder(path.parent), prefix)
    return None


def _run_in_archive(path: Path) -> ModelFolder:
    runs = [folder for folder in files.list_archive(path) if prefixes(folder)]
    if len(runs) != 1:
        raise UserError(
            f"{path} holds {len(runs)} folders with a TensorFlow checkpoint, where one is "
            "expected. Unpack it and name the model's folder."
        )
    return runs[0]


def read(folder: ModelFolder, prefix: str | None = None) -> Source:
    """Returns the named checkpoint of the folder, or else its newest."""
    prefix = prefix or _newest(folder)
    if prefix + bundle.INDEX not in folder.files:
        raise Damaged(f"{folder.label} lacks {prefix}{bundle.INDEX}. {COPY_AGAIN}")
    tensors = bundle.read(folder, prefix)
    found = {
        name: entry.shape
        for name, entry in tensors.entries.items()
        if name.startswith(_SCOPE) and not _SLOT.fullmatch(name.removeprefix(_SCOPE))
    }
    shape = _shape(folder, tensors.index.label, found)
    expected = {_SCOPE + name: dims for name, dims in _stored_shapes(shape).items()}
    settings = f"its {HPARAMS}" if HPARAMS in folder.files else "a GPT-2"
    checks.check_tensors(tensors.index.label, found, expected, settings)
    for name in expected:
        tensors.check(name)
    template = folder.files[TEMPLATE].read_json() if TEMPLATE in folder.files else None
    return Source(
        name=f"{folder.label}/{prefix}",
        shape=shape,
        tokenizer=functools.cache(lambda: _tokenizer(folder, shape)),
        open=lambda: _open(tensors, shape),
        template=checks.checked_template(f"{folder.label}/{TEMPLATE}", template),
        has_tokenizer=lambda: bool(folder.files.keys() & VOCABULARY),
        inputs=(tensors.index.path,),
    )


def write(source: Source, folder: Path, dtype: str | None) -> None:
    """Writes OpenAI's folder, always in float32, since the original tools load nothing else."""
    source = huggingface_heads.without_choice(source)
    format.require_plain(source.shape, "OpenAI's format", "Choose huggingface or orbax.")
    pointer = f'model_checkpoint_path: "{PREFIX}"\nall_model_checkpoint_paths: "{PREFIX}"\n'
    texts = {POINTER: pointer, HPARAMS: json.dumps(source.shape.to_record(), indent=2)}
    if source.template:
        texts[TEMPLATE] = json.dumps(source.template, indent=2)
    contents = source.prompt_tokenizer().openai_files() | {
        name: t.encode() for name, t in texts.items()
    }
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    shapes = {_SCOPE + name: dims for name, dims in _stored_shapes(source.shape).items()}
    with source.open() as read:
        bundle.write(folder / PREFIX, shapes, lambda name: read(name.removeprefix(_SCOPE)))


@contextlib.contextmanager
def _open(tensors: bundle.Bundle, shape: ModelConfig) -> Iterator[ReadTensor]:
    shapes = tensor_shapes(shape)
    yield lambda name: tensors.read(_SCOPE + name).reshape(shapes[name])


def _stored_shapes(shape: ModelConfig) -> dict[str, tuple[int, ...]]:
    """A kernel is stored as that of a convolution of width 1."""
    shapes = tensor_shapes(shape)
    return {name: (1, *dims) if name.endswith("/w") else dims for name, dims in shapes.items()}


def _newest(folder: ModelFolder) -> str:
    """What the `checkpoint` file names, if that is here, and otherwise the highest step."""
    present = prefixes(folder)
    named = _named(folder)
    if named in present:
        return named
    complete = {prefix for prefix in present if prefix + bundle.INDEX in folder.files} or present
    last = max(map(_step, complete))
    newest = sorted(prefix for prefix in complete if _step(prefix) == last)
    if len(newest) > 1:
        raise UserError(
            f"{folder.label} holds {', '.join(newest)}, and nothing says which is the newest. "
            f"Name one, as in {folder.label}/{newest[0]}."
        )
    if named or len(present) > 1:
        absent = f" ({named}, which its `{POINTER}` file names, is not there)" if named else ""
        notice(f"Using {newest[0]}, the highest step in {folder.label}{absent}.")
    return newest[0]


def _named(folder: ModelFolder) -> str:
    """Only the last part counts: the rest is a path on the machine that wrote it."""
    pointer = folder.files.get(POINTER)
    text = pointer.read(0, 1 << 16).decode("utf-8-sig", "replace") if pointer else ""
    match = re.search(r"""model_checkpoint_path\s*:\s*(["'])([^\r\n]*)\1""", text)
    return re.split(r"[/\\]", match[2])[-1] if match else ""


def _step(prefix: str) -> int:
    return int(match[1]) if (match := re.search(r"-(\d{1,18})$", prefix)) else -1


def _shape(folder: ModelFolder, index: str, found: dict[str, tuple[int, ...]]) -> ModelConfig:
    """The tensors tell all but the number of heads; hparams.json may state any of it."""
    for name in (_SCOPE + "wte", _SCOPE + "wpe"):
        if len(found.get(name, ())) != 2:
            raise Damaged(f"{index} lacks the matrix {name}. Check that it is a GPT-2 checkpoint.")
    n_vocab, n_embd = found[_SCOPE + "wte"]
    layers = [int(match[1]) for name in found if (match := re.match(r"model/h(\d{1,9})/", name))]
    sizes = {"n_vocab": n_vocab, "n_embd": n_embd, "n_ctx": found[_SCOPE + "wpe"][0]}
    sizes |= {"n_layer": max(layers, default=0) + 1, "n_head": 1}
    checks.check_limits(index, sizes)
    hparams = folder.files[HPARAMS].read_json() if HPARAMS in folder.files else {}
    if "n_head" not in hparams:
        sizes["n_head"] = _usual_heads(folder.label, n_embd)
    return checks.checked_shape(f"{folder.label}/{HPARAMS}", sizes | hparams, {})


def _usual_heads(where: str, n_embd: int) -> int:
    fix = f'put a file {HPARAMS} with {{"n_head": NUMBER}} beside the weights'
    for size, (_, shape) in releases.SIZES.items():
        if shape.n_embd == n_embd:
            notice(
                f"{where} does not state n_head. Using {shape.n_head}, as in the {size} of the "
                f"same width; if it was trained with another number, {fix}."
            )
            return shape.n_head
    raise UserError(
        f"{where} does not state n_head, and the weights cannot tell. Look up the number of "
        f"heads that it was trained with, and {fix}."
    )


def _tokenizer(folder: ModelFolder, shape: ModelConfig) -> Tokenizer:
    missing = [name for name in VOCABULARY if name not in folder.files]
    if len(missing) == len(VOCABULARY):
        return releases.assumed_tokenizer(folder.label, shape, " and ".join(VOCABULARY))
    if missing:
        raise UserError(f"{folder.label} lacks {missing[0]}, half of its vocabulary. {COPY_AGAIN}")
    # The two may lie in an archive, or beside the tokenizer files of another model.
    with atomic.writing(tempfile.gettempdir()), tempfile.TemporaryDirectory() as scratch:
        ours = (MANIFEST, "tokenizer.json") if MANIFEST in folder.files else ()
        for name in folder.files.keys() & {*VOCABULARY, *ours}:
            Path(scratch, name).write_bytes(folder.files[name].read_whole())
        try:
            tokenizer = tokenizer_lib.load(Path(scratch))
        except UserError as error:
            raise UserError(str(error).replace(scratch, folder.label)) from error
    return checks.checked_tokenizer(folder.label, tokenizer, shape)


FORMAT = format.Format("openai", find, rank=20, write=write, dtypes=("float32",))
