"""Opens a file's bytes, through whatever has compressed them, and decodes text."""

import bz2
import codecs
import contextlib
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO, Any

from .errors import InputError, first_line_of, import_for
from .files import clutter_among, is_hidden

_BLOCK_BYTES = 1 << 20
_UNPACKERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".lzma": lzma.open,
}
_ARROW_CODECS = {".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4"}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)


@dataclass
class Stream:
    name: PurePath
    """For an archive's member, as if the archive were a folder."""
    bytes: IO[bytes]

    def text(self, encoding: str) -> Iterator[str]:
        """In blocks, without a byte-order mark."""
        line, is_first = 1, True
        blocks = iter(lambda: self.bytes.read(_BLOCK_BYTES), b"")
        try:
            for block in codecs.iterdecode(blocks, encoding):
                if is_first:
                    self._require_text(block)
                yield block.removeprefix("\ufeff") if is_first else block
                line, is_first = line + block.count("\n"), False
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].count(b"\n")
            raise InputError(
                f"{self.name}, line {line} is not {encoding.upper()}. If it is text, such as "
                "UTF-16 or cp1252, give --encoding. If it is a table such as Parquet, or packed as "
                "by gzip, give it the suffix of that"
            ) from None

    def _require_text(self, start: str) -> None:
        if start.startswith("version https://git-lfs"):
            raise InputError(
                f"{self.name} is a Git LFS pointer; fetch the file with `git lfs pull`"
            )
        if "\0" in start[:4096]:
            raise InputError(f"{self.name} is binary data or tokens; or if UTF-16, give --encoding")


@contextlib.contextmanager
def naming_damage(name: PurePath) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise InputError(f"cannot read {name}: {first_line_of(error)}") from None


def streams_in(path: Path, file: IO[bytes]) -> Iterator[Stream]:
    suffixes = [suffix.lower() for suffix in path.suffixes] or [""]
    if suffixes[-1] == ".zip":
        with zipfile.ZipFile(file) as archive:
            members = {
                Path(each.filename): each for each in archive.infolist() if not each.is_dir()
            }
            for name in sorted(members.keys() - clutter_among(members)):
                if members[name].flag_bits & 1:
                    raise InputError(f"{path} is encrypted; unpack it first")
                if not is_hidden(name):
                    yield Stream(path / name, archive.open(members[name]))
    elif suffixes[-1] == ".tgz" or ".tar" in suffixes[-2:]:
        with tarfile.open(fileobj=_unpacked(path, file), mode="r|*") as tar:
            for member in tar:
                if member.isfile() and not is_hidden(Path(member.name)):
                    yield Stream(path / member.name, tar.extractfile(member))  # type: ignore[arg-type]
    else:
        yield Stream(path, _unpacked(path, file))


def _unpacked(path: Path, file: IO[bytes]) -> IO[bytes]:
    suffix = path.suffix.lower()
    if suffix in _ARROW_CODECS:
        arrow = import_for(str(path), "pyarrow", "pyarrow")
        file = arrow.CompressedInputStream(file, _ARROW_CODECS[suffix])
    elif suffix in _UNPACKERS:
        file = _UNPACKERS[suffix](file)
    return file


def with_unix_newlines(blocks: Iterator[str]) -> Iterator[str]:
    held = ""
    for block in blocks:
        block = held + block
        held = "\r" if block.endswith("\r") else ""
        yield block[: len(block) - len(held)].replace("\r\n", "\n")
    yield held
