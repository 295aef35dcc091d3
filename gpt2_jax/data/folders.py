"""Sorts the files of a data set's folder or archive into splits, and leaves out its metadata."""

import collections
import re
from collections.abc import Mapping
from pathlib import PurePath

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# A word of a path, as in data/train-00000.parquet, devset.csv or wnut17train.txt. Spaces do not
# separate words here: "night train.txt" is a title.
_SPLIT = re.compile(rf"(?<![^\W\d_]| )({'|'.join(SPLITS)})(?:set|data)?(?![^\W\d_]| )")
_PROSE = re.compile(r"(readme|licen[cs]e|copying|citation|changelog)([._-]\w+)?\.(md|txt)")
_METADATA = re.compile(r"dataset[_-](infos?|dict|metadata)\.json")
_SAVED_BY_DATASETS = re.compile(r"state\.json|cache-[0-9a-f_of]+\.arrow")


def splits(formats: Mapping[PurePath, str]) -> dict[str, list[PurePath]]:
    """Returns the files of each split, under the keys "train", "validation" and "test".

    `formats` maps each data file's path inside the folder to its format. All data is "train" unless
    the names clearly show splits.
    """
    data = _without_descriptions(formats)
    if any(file.name.lower() == "train.bin" for file in data):  # beside the text it was made from
        data = [file for file in data if formats[file] == "bin"]
    found = collections.defaultdict(list)
    for file in data:
        found[_split_of(file)].append(file)
    unmarked = found.pop("", [])
    # Among many stories, two may well be called night-train.txt and the-test.txt.
    exact = {SPLITS.get(part.split(".")[0].lower()) for file in data for part in file.parts}
    clear = 2 * len(unmarked) <= len(data) or len(exact - {None}) > 1
    return dict(found) if "train" in found and len(found) > 1 and clear else {"train": data}


def is_prose(file: PurePath) -> bool:
    """Returns whether a file is a README, a licence or the like."""
    return bool(_PROSE.fullmatch(file.name.lower()))


def _split_of(file: PurePath) -> str:
    """Returns a file's split, from a folder named for one, or else the path's last split word."""
    parts = [part.lower() for part in file.parts]
    words = [part for part in parts[:-1] if part in SPLITS] or _SPLIT.findall("/".join(parts))
    return SPLITS[words[-1]] if words else ""


def _without_descriptions(formats: Mapping[PurePath, str]) -> list[PurePath]:
    saved = {file.parent for file, kind in formats.items() if kind == "arrow"}
    data = [
        file
        for file in formats
        if not _METADATA.fullmatch(file.name.lower())
        and not (file.parent in saved and _SAVED_BY_DATASETS.fullmatch(file.name))
    ]
    rest = [file for file in data if not is_prose(file)]
    # If all the other files are Markdown, a README counts as data too.
    is_pages = all(file.suffix.lower() == ".md" for file in rest)
    return (data if is_pages else rest) or list(formats)
