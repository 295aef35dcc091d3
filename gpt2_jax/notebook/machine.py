"""Handles the notebook's machine: its accelerator, and the features of Colab and Kaggle."""

import importlib
import os
import shutil
import sys
from pathlib import Path
from types import ModuleType

import jax

from gpt2_jax import runtime
from gpt2_jax.checkpoint import atomic, files
from gpt2_jax.errors import UserError
from gpt2_jax.model import kernel_check
from gpt2_jax.training import benchmark, checkup
from gpt2_jax.weights.resolve import resolve

KAGGLE_INPUT = Path("/kaggle/input")


def check_machine(doctor: bool) -> None:
    """Opens the devices and names them. With `doctor`, it runs that command's checks too."""
    runtime.start()  # before JAX opens a GPU with its own, smaller share of the memory
    device = jax.devices()[0]
    print(f"{jax.device_count()} x {device.device_kind}, JAX {jax.__version__}")
    if device.platform == "cpu":
        menu = "Settings > Accelerator" if on_kaggle() else "Runtime > Change runtime type"
        print(f"No accelerator is attached, so training will be slow. Choose one under {menu}.")
    if doctor:  # in this process, as a second one cannot open the accelerator
        print(checkup.text(report := checkup.examine()))
        if not report["ok"]:
            raise UserError(
                "A check that a run needs has failed. Try another accelerator, and paste the lines "
                "above into a bug report."
            )


def print_report(model: str) -> None:
    """Prints a block for a bug report: `doctor`'s checks, and the speed at the size of `model`."""
    shape, parts = resolve(model).shape, [checkup.text(checkup.examine())]
    try:
        parts.append(benchmark.report(shape))
    except Exception as problem:  # any failure belongs in the report
        parts.append(f"The benchmark failed with {kernel_check.described(problem)}")
    print("Paste this into your report:", "```", "\n\n".join(parts), "```", sep="\n")


def on_kaggle() -> bool:
    """Returns whether the notebook runs on Kaggle."""
    return "KAGGLE_KERNEL_RUN_TYPE" in os.environ


def in_colab() -> bool:
    """Returns whether this is Colab. Kaggle's image has Colab's module too, but no Drive."""
    return "google.colab" in sys.modules and not on_kaggle()


def _colab(name: str) -> ModuleType:
    return getattr(importlib.import_module("google.colab"), name)


def show_port(port: int) -> None:
    """Has Colab show a local server's page in a frame under the cell."""
    _colab("output").serve_kernel_port_as_iframe(port, height=640)


def my_drive() -> Path:
    """Mounts Google Drive if it is not mounted yet, and returns its top folder."""
    top = Path("drive/MyDrive").absolute()
    try:
        files.check_mounted(top)
    except UserError:
        _colab("drive").mount(str(top.parent))
    return top


def flush_drive() -> None:
    """Unmounts Drive, which makes it finish uploading all that was written."""
    if in_colab() and Path("drive/MyDrive").exists():
        _colab("drive").flush_and_unmount()
        print("Drive has received everything, and is unmounted.")


def locate(name: str) -> str:
    """Finds a form's file, folder or glob: here, or else in My Drive or Kaggle's inputs."""
    path = Path(os.path.expanduser(name))
    if ":" in name.split("/")[0]:  # tfds:NAME, gs://BUCKET
        return name
    if in_colab() and path.absolute().is_relative_to(Path("drive").absolute()):
        my_drive()
    if path.is_absolute() or any(Path().glob(str(path))) or path.exists():
        return str(path)
    if in_colab():
        return str(my_drive() / path)
    return str(KAGGLE_INPUT / path) if on_kaggle() else str(path)


def uploaded(folder: Path) -> Path:
    """Asks for files once, and keeps them in `folder`. Returns the one file, or else the folder."""
    if any(folder.glob("*")):
        print("Using this run's earlier upload. For other data, give the run a new name.")
    elif not in_colab():
        where = "Add it under Add Input, and give" if on_kaggle() else "Give"
        raise UserError(f"Only Colab can upload a file from here. {where} its path as DATA.")
    else:
        print("Upload the data to train on.")
        if not (contents := _colab("files").upload()):
            raise UserError("Nothing was uploaded. Run this cell again, and choose your file.")
        with atomic.new_folder(folder) as partial:
            for name, content in contents.items():
                (partial / Path(name).name).write_bytes(content)
    first, *more = folder.glob("*")
    return folder if more else first


def download(folder: Path) -> None:
    """Packs the folder into a tar file, and downloads it in Colab or else prints its path."""
    with atomic.writing(folder):
        archive = shutil.make_archive(str(folder), "tar", folder)
    if in_colab():
        _colab("files").download(archive)
    else:
        print(f"Download {archive} from the list of files.")
