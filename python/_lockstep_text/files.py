"""Which files the arguments name, and what each holds."""

import glob
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePath

from .errors import InputError
from .model_files import settings_in

FORMATS = {
    "text": "text",
    "jsonl": "JSON Lines",
    "json": "JSON",
    "csv": "CSV",
    "tsv": "TSV",
    "parquet": "Parquet",
    "arrow": "Arrow",
}
_SUFFIXES = {f".{name}": name for name in FORMATS} | {
    ".txt": "text",
    ".md": "text",
    ".ndjson": "jsonl",
    ".pq": "parquet",
    ".feather": "arrow",
}
_CLUTTER = re.compile(
    r"thumbs\.db|desktop\.ini|meta\.pkl|dataset_(infos?|dict)\.json|_success|.*(_builder|_info)\.lock"
    r"|~\$.*|cache-[0-9a-f]{16}.*\.arrow"
)
_DESCRIPTIONS = re.compile(r"(readme|licen[cs]e)(\.md|\.txt|\.rst)?")


def format_of(name: PurePath) -> str | None:
    """By its last suffix that is known, as in d.jsonl.00 or d.csv.gz."""
    suffixes = (suffix.lower() for suffix in reversed(name.suffixes))
    return next((_SUFFIXES[suffix] for suffix in suffixes if suffix in _SUFFIXES), None)


def is_hidden(name: PurePath) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in name.parts)


@dataclass
class Listing:
    files: list[Path]
    passed_over: list[Path]


def list_files(patterns: list[str], split: str | None) -> Listing:
    found: list[Path] = []
    other_splits: list[Path] = []
    for pattern in patterns:
        files = _files_named_by(pattern)
        others = _of_other_splits(pattern, files, split)
        found += [file for file in files if file not in others]
        other_splits += sorted(others)
    clutter = clutter_among(found)
    files = [file for file in found if file not in clutter]
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is not a regular file")
    return Listing(files, [file for file in found if file in clutter] + other_splits)


def clutter_among(files: Iterable[Path]) -> set[Path]:
    """What tools leave beside data. A README counts as that only beside records."""
    names = {file: file.name.lower() for file in files}
    clutter = {file for file, name in names.items() if _CLUTTER.fullmatch(name)}
    clutter |= {f for f, name in names.items() if name == "state.json" and _is_in_data_set(f)}
    records = (file for file in names.keys() - clutter if format_of(file) not in (None, "text"))
    folders = {folder for file in records for folder in file.parents}
    clutter |= {
        f for f, name in names.items() if _DESCRIPTIONS.fullmatch(name) and f.parent in folders
    }
    return clutter if len(clutter) < len(names) else set()


def _is_in_data_set(file: Path) -> bool:
    return file.with_name("dataset_info.json").exists()


def _files_named_by(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    matches = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
    files: list[Path] = []
    for match in map(Path, sorted(matches)):
        inner = glob.glob("**", root_dir=match, recursive=True) if match.is_dir() else [""]  # noqa: PTH207
        visible = (match / name for name in inner if not is_hidden(PurePath(name)))
        files += sorted(file for file in visible if not file.is_dir())
    if not files:
        raise InputError(f"no file matches {pattern}")
    return list(dict.fromkeys(files))  # ** matches a folder, and again what is in it.


def _of_other_splits(pattern: str, files: list[Path], split: str | None) -> set[Path]:
    data = set(files) - clutter_among(files)
    if split is None:
        splits = sorted({name for file in data if (name := _split_of(file))})
        if len(splits) > 1:
            raise InputError(f"{pattern} holds the splits {', '.join(splits)}; choose by --split")
        return set()
    word = re.compile(rf"(^|[-_.]){re.escape(split)}($|[-_.])")

    def is_wanted(file: Path) -> bool:
        stated = _split_of(file)
        return stated == split if stated else any(map(word.search, file.parts[-2:]))

    others = {file for file in files if not is_wanted(file)}
    if others >= data:
        raise InputError(f"--split: {pattern} has no file of a split named {split}")
    return others


def _split_of(file: Path) -> str | None:
    """As the datasets library saves, caches and uploads them."""
    if format_of(file) not in ("arrow", "parquet"):
        return None
    if (file.parent.parent / "dataset_dict.json").exists():
        return file.parent.name
    if _is_in_data_set(file):
        splits = settings_in(file.with_name("dataset_info.json")).get("splits") or ()
        name = re.sub(r"-\d+-of-\d+$", "", file.stem)
        return max((split for split in splits if name.endswith(f"-{split}")), key=len, default=None)
    uploaded = re.match(r"((?:train|test|valid|dev)\w*)-\d{5}-of-\d{5}", file.name)
    return uploaded[1] if uploaded else None
