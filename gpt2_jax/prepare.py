"""Tokenizes a corpus into one file of uint16 ids, each document followed by an end-of-text id.

python -m gpt2_jax.prepare --data=poems.txt --output=tokens.bin
"""

from pathlib import Path

from absl import flags

from gpt2_jax import cli, config
from gpt2_jax.data import dataset, export
from gpt2_jax.errors import UserError
from gpt2_jax.weights.resolve import resolve_tokenizer

_READING = {
    "encoding": "The encoding of text files.",
    "documents": "What a document of a text file is: file, lines or paragraphs.",
    "column": "The column or field to read.",
    "prompt_column": "A column that comes before it.",
    "cache_dir": "Where tokens are cached.",
}


def define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    flags.DEFINE_string("data", "", "A file, folder, glob or tfds:NAME.", flag_values=values)
    flags.DEFINE_string("output", "tokens.bin", "The file to write.", flag_values=values)
    flags.DEFINE_string(
        "model",
        "124M",
        "The model whose tokenizer to use, or a tokenizer file.",
        flag_values=values,
    )
    for name, text in _READING.items():
        flags.DEFINE_string(name, config.KEYS[f"data.{name}"].default, text, flag_values=values)
    return values


def main(values: flags.FlagValues) -> None:
    if not values.data:
        raise UserError("Give the corpus as --data=FILE. A folder, a glob or tfds:NAME works too.")
    changes = {f"data.{name}": values[name].value for name in _READING}
    asked = config.changed(config.default_config(), changes | {"data.train": values.data})
    data, output = config.checked(asked).data, Path(values.output).expanduser()
    dataset.check_paths(data)
    export.check_output(output)
    cached = export.write_bin(data, resolve_tokenizer(values.model), output)
    print(f"Wrote {len(cached.ids):,} tokens of {cached.documents:,} document(s) to {output}")


if __name__ == "__main__":
    cli.run(main, define_flags(), __doc__)
