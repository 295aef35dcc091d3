"""The flag parsing and error reporting that the commands share."""

import io
import re
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from absl import flags
from ml_collections import ConfigDict, FieldReference, config_flags

from gpt2_jax import config as config_lib
from gpt2_jax.errors import UserError, notice

INTERRUPTED = 130


def run(main: Callable[[flags.FlagValues], None], values: flags.FlagValues, usage: str) -> NoReturn:
    """Parses the command line into `values`, calls `main`, and exits."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if {"-h", "--help"} & set(sys.argv):
        print(usage.strip(), values.get_help(include_special_flags=False), sep="\n")
        sys.exit(0)
    try:
        parse(values, sys.argv)
        main(values)
    except UserError as error:
        notice(f"Error: {error}")
        sys.exit(error.exit_code)
    except KeyboardInterrupt as interrupt:
        sys.exit(getattr(interrupt, "exit_code", INTERRUPTED))
    except BrokenPipeError:  # as after `| head`
        sys.stdout = io.StringIO()
    sys.exit(0)


def define_config(values: flags.FlagValues) -> None:
    """Adds `--config` and `--config.KEY`; the checked result is `values.config`."""
    flags.DEFINE_string(
        "config",
        None,
        "A preset's name or a config file. Change any key with --config.KEY=VALUE.",
        flag_values=values,
    )


def parse(values: flags.FlagValues, argv: Sequence[str]) -> None:
    try:
        rest = values(list(argv), known_only=True)[1:]
    except flags.Error as error:
        raise UserError(f"{error}. See --help.") from None
    if "config" in values:
        if not values.config:
            raise UserError("Name a preset or a config file, as in --config=124m.")
        if "workdir" in values and values.workdir is None:
            values.workdir = f"runs/{config_lib.preset_path(values.config).stem}"  # type: ignore
        config, rest = _with_overrides(config_lib.get_config(values.config), rest)
        values.config = config  # type: ignore[assignment]
    if rest and rest[0].startswith("-"):
        name = rest[0].split("=")[0]
        known = [f"--{flag}" for flag in values]
        known += [f"--config.{key}" for key in config_lib.KEYS if "config" in values]
        raise UserError(f"There is no flag {name}. {config_lib.suggestion(name, known)}")
    if rest:
        raise UserError(f"{rest[0]!r} belongs to no flag. Put quotes around a value with spaces.")


def _with_overrides(config: ConfigDict, args: list[str]) -> tuple[ConfigDict, list[str]]:
    """Applies the `--config.KEY` among `args`, and returns the other arguments."""
    for arg in args:
        if match := re.match(r"--?(?:no)?config\.([^=]*)", arg):
            config_lib.find_key(match[1])
    # config_flags parses a value by its field's type, which an unset field must be told.
    typed = config_lib.default_config()
    for name, value in config_lib.flatten(config).items():
        group, field = name.split(".")
        typed[group][field] = FieldReference(value, field_type=config_lib.KEYS[name].kind)
    values, argv = flags.FlagValues(), ["", *args]
    try:
        config_flags.DEFINE_config_dict("config", typed, flag_values=values, sys_argv=argv)
        rest = values(argv, known_only=True)[1:]
    except (flags.Error, ValueError) as error:
        if match := re.match(r"flag --config\.([\w.]+)=(.*?): ", str(error), re.DOTALL):
            raise config_lib.bad_value(match[1], match[2]) from None
        raise UserError(f"{error}. Write --config.KEY=VALUE.") from None
    return config_lib.checked(values.config), rest
