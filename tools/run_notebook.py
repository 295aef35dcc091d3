"""Executes the notebook from top to bottom, with only `google.colab` replaced.

python tools/run_notebook.py FOLDER MODEL=\\"124M\\" STEPS=20 --upload=poems.txt

Arguments set form fields to Python literals. FOLDER stands for Colab's /content, and the executed
notebook is left there.
"""

import argparse
import os
import re
from pathlib import Path

import nbclient
import nbformat

NOTEBOOK = Path(__file__).parents[1] / "colab/finetune_gpt2.ipynb"

# Drive is a link to a folder that outlives the machine. Uploads are taken from a queue.
COLAB = """
import os, shutil, types
from pathlib import Path

queue = {uploads!r}
output = None  # JAX's debugger imports it
drive = types.SimpleNamespace(
    mount=lambda path: os.symlink({drive!r}, path), flush_and_unmount=lambda: os.unlink("drive")
)
files = types.SimpleNamespace(
    upload=lambda: {{shutil.copy(queue.pop(0), "."): b""}},
    download=lambda path: print("Downloading", Path(path).stat().st_size, "bytes"),
)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("fields", nargs="*")
    parser.add_argument("--upload", action="append", default=[], type=os.path.abspath)
    args = parser.parse_args()
    folder = args.folder.resolve()
    drive, stand_in = folder.parent / "google-drive", folder / "stand-in/google/colab.py"
    for path in (drive / "MyDrive", stand_in.parent):
        path.mkdir(parents=True, exist_ok=True)
    stand_in.write_text(COLAB.format(uploads=args.upload, drive=str(drive)))
    paths = [str(stand_in.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)

    notebook = nbformat.read(NOTEBOOK, as_version=4)
    for name, value in (field.split("=", 1) for field in args.fields):
        line = re.compile(rf"^{name} = .*?(?=  # @param)", re.MULTILINE)
        (cell,) = [cell for cell in notebook.cells if line.search(cell.source)]
        cell.source = cell.source.replace(line.findall(cell.source)[0], f"{name} = {value}")
    nbclient.execute(notebook, cwd=folder, timeout=None)
    nbformat.write(notebook, folder / NOTEBOOK.name)


if __name__ == "__main__":
    main()
