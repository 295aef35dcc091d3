"""Executes the notebook from top to bottom, with only `google.colab` replaced.

python -m tools.checks.run_notebook FOLDER MODEL=\\"124M\\" STEPS=20 --upload=poems.txt

Arguments set form fields to Python literals. FOLDER/content stands for Colab's /content, and is
emptied first, as on a new machine. FOLDER/drive outlives it. FOLDER gets the executed notebook.
"""

import argparse
import ast
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import nbclient
import nbformat

NOTEBOOK = Path(__file__).parents[2] / "colab/finetune_gpt2.ipynb"

# Mounting moves Drive in and unmounting moves it away, so no old path leads to it afterwards.
# Colab's kernel has imported this module, numpy and protobuf before the first cell.
COLAB = """
import google.protobuf, numpy, os, sys, types
from pathlib import Path

colab = sys.modules["google.colab"] = types.ModuleType("google.colab")
colab.queue = []
colab.output = types.SimpleNamespace(
    serve_kernel_port_as_iframe=lambda port, height: print("A frame shows port", port)
)
colab.drive = types.SimpleNamespace(
    mount=lambda path: os.rename("../drive", path),
    flush_and_unmount=lambda: os.rename("drive", "../drive"),
)
colab.files = types.SimpleNamespace(
    upload=lambda: {(file := Path(colab.queue.pop(0))).name: file.read_bytes()},
    download=lambda path: print("Downloading", Path(path).stat().st_size, "bytes"),
)
"""


class Machine:
    """One kernel, in which the notebook may be run several times."""

    def __init__(self, client: nbclient.NotebookClient) -> None:
        self._client = client

    def execute(self, cell: nbformat.NotebookNode) -> nbformat.NotebookNode:
        cells = self._client.nb.cells
        cells.append(cell)
        return self._client.execute_cell(cell, len(cells) - 1)

    def run(
        self, fields: Mapping[str, object], uploads: Sequence[Path] = (), titles: str = ""
    ) -> list[nbformat.NotebookNode]:
        """Runs all cells, or those whose title matches `titles`, and returns their outputs."""
        self.execute(nbformat.v4.new_code_cell(f"colab.queue = {list(map(str, uploads))!r}"))
        cells = [
            cell for cell in filled_in(fields) if re.search(titles, cell.source.split("\n")[0])
        ]
        done = [self.execute(cell) for cell in cells]
        return [output for cell in done for output in cell.get("outputs", [])]


def filled_in(fields: Mapping[str, object]) -> list[nbformat.NotebookNode]:
    cells = nbformat.read(NOTEBOOK, as_version=4).cells
    for name, value in fields.items():
        line = re.compile(rf"^{name} = .*?(?=  # @param)", re.MULTILINE)
        (cell,) = [cell for cell in cells if line.search(cell.source)]
        cell.source = cell.source.replace(line.findall(cell.source)[0], f"{name} = {value!r}")
    for cell in cells:
        cell.id = os.urandom(4).hex()
    return cells


@contextmanager
def new_machine(folder: Path, env: Mapping[str, str] = os.environ) -> Iterator[Machine]:
    """A fresh kernel on an empty disk. It is killed at the end, as by a disconnect."""
    content, drive = folder / "content", folder / "drive"
    if content.exists() and not (folder / NOTEBOOK.name).exists():
        sys.exit(f"{content} was not made by this tool. Name another folder.")
    shutil.rmtree(content, ignore_errors=True)
    for path in (content, drive / "MyDrive"):
        path.mkdir(parents=True, exist_ok=True)
    notebook = nbformat.v4.new_notebook()
    client = nbclient.NotebookClient(
        notebook, kernel_name="python3", timeout=None, shutdown_kernel="immediate"
    )
    try:
        with client.setup_kernel(cwd=str(content), env=dict(env)):
            machine = Machine(client)
            machine.execute(nbformat.v4.new_code_cell(COLAB))
            yield machine
    finally:
        nbformat.write(notebook, folder / NOTEBOOK.name)
        if not drive.exists():
            (content / "drive").rename(drive)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("fields", nargs="*")
    parser.add_argument("--upload", action="append", default=[], type=os.path.abspath)
    parser.add_argument("--cells", default="", help="a pattern for their titles; by default all")
    args = parser.parse_args()
    fields = dict(field.split("=", 1) for field in args.fields)
    with new_machine(args.folder.resolve()) as machine:
        values = {name: ast.literal_eval(x) for name, x in fields.items()}
        machine.run(values, args.upload, args.cells)


if __name__ == "__main__":
    main()
