"""The keys that say how to read data. Where there is no config, they are flags and keywords."""

from collections.abc import Mapping

from ml_collections import ConfigDict

from gpt2_jax import config as config_lib
from gpt2_jax.errors import UserError

# Each is the last name of a key in `config.data`.
OPTIONS = {
    "encoding": "The encoding of text files; utf-8 by default.",
    "encoding_errors": "strict, or replace to go on past bytes that are not in that encoding.",
    "documents": "What a document of a text file is: file, lines or paragraphs.",
    "column": "The column or field to read.",
    "prompt_column": "A column that comes before it, and is not learned or scored.",
    "label_column": "The column of a head's labels, if it is not the one of training.",
    "columns": "Names for the columns of a file without a header, as in text,label.",
    "template": "Makes a row into text, with what is given inside [[ ]]: '[[{author}:]] {text}'.",
    "skip_bad_rows": "Leave out rows that cannot be read, and count them.",
    "token_dtype": "The width of the ids in a bare .bin, such as uint16.",
    "cache_dir": "Where tokens are cached.",
}
# A run chooses these keys. Where data is only read, they have fixed values.
_WITHOUT_A_RUN = {
    "data.seq_len": 1024,
    "data.examples": False,
    "data.holdout": "random",
    "data.validation_fraction": 0.05,
}


def data_config(
    options: Mapping[str, object], kind: str = "language", /, **others: object
) -> ConfigDict:
    """A checked `config.data` for a task's `kind`, from a user's `options` and our `others`."""
    if unknown := sorted(options.keys() - OPTIONS):
        advice = config_lib.suggestion(unknown[0], OPTIONS)
        raise UserError(f"There is no option {unknown[0]}. {advice}")
    changes = _WITHOUT_A_RUN | {
        f"data.{name}": config_lib.check_value(f"data.{name}", value)
        for name, value in {**options, **others}.items()
    }
    changes["task.kind"] = kind
    return config_lib.checked(config_lib.changed(config_lib.default_config(), changes)).data
