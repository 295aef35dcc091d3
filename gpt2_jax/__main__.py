"""`gpt2-jax COMMAND` and `python -m gpt2_jax COMMAND` are `python -m gpt2_jax.COMMAND`."""

import ast
import runpy
import sys
from pathlib import Path

import gpt2_jax
from gpt2_jax import cli
from gpt2_jax.errors import UserError


def commands() -> dict[str, str]:
    """Each module that defines flags, with the first line of its docstring. None is imported."""
    found = {}
    for file in sorted(Path(__file__).parent.glob("[!_]*.py")):
        if "\ndef define_flags(" in (code := file.read_text("utf-8")):
            found[file.stem] = (ast.get_docstring(ast.parse(code)) or "").partition("\n")[0]
    return found


def main() -> None:
    known, name = commands(), sys.argv[1] if sys.argv[1:] else "help"
    if name == "help":  # alone, or before a command
        name = sys.argv[2] if sys.argv[2:] else "--help"
        sys.argv[1:] = [name, "--help"]
    if name in known:
        del sys.argv[1]
        runpy.run_module(f"gpt2_jax.{name}", run_name="__main__", alter_sys=True)
        return

    def refuse(_: cli.Flags) -> None:
        advice = cli.near(name, known).replace("See --help.", f"Choose from: {', '.join(known)}.")
        raise UserError(f"There is no command {name[:80]}. {advice}")

    sys.argv[1:] = [name] if name in ("-h", "--help", "--version") else []
    listed = "\n".join(f"  {command:10}{summary}" for command, summary in known.items())
    usage = f"{gpt2_jax.__doc__}\n\ngpt2-jax COMMAND [FLAGS]\n\n{listed}\n\n"
    cli.run(refuse, cli.Flags(), usage + "gpt2-jax COMMAND --help lists a command's flags.")


if __name__ == "__main__":
    main()
