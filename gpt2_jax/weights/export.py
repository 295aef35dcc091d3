"""Writes any Source as a self-contained folder."""

from pathlib import Path

from gpt2_jax.checkpoint import atomic, outputs
from gpt2_jax.errors import UserError
from gpt2_jax.weights import files, lora
from gpt2_jax.weights.format import all_formats
from gpt2_jax.weights.source import Source

FORMATS = {format.name: format for format in all_formats() if format.write}
DTYPES = tuple(dict.fromkeys(dtype for format in FORMATS.values() for dtype in format.dtypes))


def export(
    source: Source, output: Path, format: str, dtype: str | None = None, overwrite: bool = False
) -> None:
    """Writes the folder `output`, which appears whole or not at all.

    Args:
        source: the model.
        output: a new or empty folder, unless `overwrite` is set.
        format: one of FORMATS.
        dtype: one of that format's. None loses no precision.
        overwrite: replace what `output` holds.
    """
    check_format(format, dtype)
    write, output = FORMATS[format].write, files.expanded(output)
    assert write
    _check_output(source, output, overwrite)
    source.tokenizer()  # fails sooner than the weights would arrive
    with atomic.new_folder(output) as folder:
        write(lora.merged(source), folder, dtype)
        _check_output(source, output, overwrite)  # files may have come meanwhile


def check_format(format: str, dtype: str | None) -> None:
    """Refuses a format that is not written, or a dtype that it lacks."""
    if format not in FORMATS:
        raise UserError(f"There is no format {format!r:.40}. Choose from: {', '.join(FORMATS)}.")
    if dtype not in (None, *(dtypes := FORMATS[format].dtypes)):
        raise UserError(
            f"The format {format} has no dtype {dtype!r:.40}. Choose from: {', '.join(dtypes)}."
        )


def _check_output(source: Source, output: Path, overwrite: bool) -> None:
    if output.parts[:1] == ("gs:",):
        raise UserError("An export is written to a local folder. Copy it to the bucket from there.")
    with atomic.writing(output):
        target = output.resolve()
        if Path.cwd().is_relative_to(target):
            raise UserError(
                f"{output} is, or holds, the current folder. Name a new folder as the output."
            )
        if target.exists() and not target.is_dir():
            raise UserError(f"{output} is a file. Name a new folder as the output.")
        outputs.check_output(output, [source.name, *source.inputs])
        if not (target.exists() and any(target.iterdir())):
            return
    if not overwrite:
        raise UserError(
            f"{output} is not empty. Name another folder, or replace all that is in it with "
            "--overwrite (in Python, overwrite=True)."
        )
