"""Writes llm.c's format, or with masks llmq's; docs/data.md has the additions to both."""

import contextlib
import os
import shutil
import struct
import tempfile
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .documents import Content

_HEADER_BYTES, _OWN_HEADER_AT, _VERSION = 1024, 512, 1


@dataclass(frozen=True)
class Origin:
    content: Content
    vocabulary: int
    tokenizer_hash: int
    tokenizer_name: str


class ShardWriter:
    def __init__(self, folder: Path, origin: Origin, shard_tokens: int) -> None:
        self._folder, self._origin, self._shard_tokens = folder, origin, shard_tokens
        self._is_masked = origin.content is not Content.TEXT
        self._tokens = array("H" if origin.vocabulary <= 1 << 16 and not self._is_masked else "I")
        self._digits = bytearray()  # For each token, 1 if it is a target.
        self._starts = array("Q")
        self._shard: _Shard | None = None
        self._last_id = 0
        self.shards = self.written = self.targets = 0

    def add(self, ids: list[int], digits: bytes, starts_document: bool) -> None:
        if starts_document and ids:
            self._starts.append(self.written + len(self._tokens))
            digits = digits and b"0" + digits[1:]  # Nothing in its document comes before it.
        self._tokens.fromlist(ids)
        self._digits += digits

    def flush(self, is_end: bool = False) -> None:
        """An input's bit is that of the token after it, so one token waits until the end."""
        if is_end:
            self._digits += b"0"
        while (ready := len(self._tokens) - (not is_end)) > 0:
            shard = self._shard = self._shard or _Shard(
                self._folder / f"{self.shards:06}.bin", self._last_id
            )
            count = min(ready, self._shard_tokens - shard.count)
            starts = bisect_left(self._starts, self.written + count)
            first = self.written - shard.count
            digits = self._digits[1 : count + 1]
            shard.append(
                self._tokens[:count], digits, [start - first for start in self._starts[:starts]]
            )
            del self._tokens[:count], self._digits[:count], self._starts[:starts]
            self.written += count
            self.targets += digits.count(b"1")
            if shard.count == self._shard_tokens or (is_end and not self._tokens):
                shard.close(self._header_of(shard))
                self._shard, self._last_id, self.shards = None, shard.id, self.shards + 1

    def _header_of(self, shard: "_Shard") -> bytes:
        origin = self._origin
        if self._is_masked:
            fields = struct.pack("<8s5i", b"BIN.TOK\n", 2, 4, shard.count, origin.vocabulary, 1)
        else:
            kind = (20240520, 1) if self._tokens.itemsize == 2 else (20240801, 7)
            fields = struct.pack("<3i", *kind, shard.count)
        own = struct.pack(
            "<8s2IQ4I256s",
            *(b"LOCKSTEP", _VERSION, origin.content, origin.tokenizer_hash),
            *(shard.id, 0 if shard.starts[:1] == array("I", [0]) else self._last_id),
            *(len(shard.starts), shard.starts[-1] if shard.starts else 0),
            os.fsencode(origin.tokenizer_name)[-256:],
        )
        filler = b"*" if self._is_masked else b"\0"
        return (fields.ljust(_OWN_HEADER_AT, filler) + own).ljust(_HEADER_BYTES, filler)


class _Shard:
    """Its tokens go straight to the disk. Its mask, an eighth of a byte for each, is held."""

    def __init__(self, path: Path, last_id: int) -> None:
        self._path, self._file = path, path.open("wb")
        self._file.seek(_HEADER_BYTES)
        self._mask, self._digits = bytearray(), bytearray()
        self._checksum = last_id
        self.starts = array("I")
        self.count = 0

    @property
    def id(self) -> int:
        return zlib.crc32(self.starts, self._checksum) or 1

    def append(self, tokens: "array[int]", digits: bytearray, starts: list[int]) -> None:
        self._file.write(tokens)
        self._checksum = zlib.crc32(tokens, self._checksum)
        self.starts.fromlist(starts)
        self.count += len(tokens)
        self._digits += digits
        self._pack_digits(len(self._digits) // 8 * 8)

    def close(self, header: bytes) -> None:
        self._pack_digits(len(self._digits))
        with self._file as file, self._path.with_suffix(".docs").open("wb") as index:
            file.write(self._mask)
            file.seek(0)
            file.write(header)
            index.write(
                struct.pack("<8s2I", b"LOCKDOCS", _VERSION, self.id) + self.starts.tobytes()
            )
            for each in file, index:
                each.flush()
                os.fsync(each.fileno())

    def _pack_digits(self, count: int) -> None:
        if count:
            self._mask += int(self._digits[:count][::-1], 2).to_bytes((count + 7) // 8, "little")
            del self._digits[:count]


@contextlib.contextmanager
def whole_or_absent(out: Path) -> Iterator[Path]:
    """A folder that becomes `out` on success, so that nobody trains on a part of the corpus."""
    nearest = next(folder for folder in out.parents if folder.exists())
    scratch = Path(tempfile.mkdtemp(dir=nearest, prefix=f".{out.name}-"))
    try:
        (scratch / "shards").mkdir()
        yield scratch / "shards"
        out.parent.mkdir(parents=True, exist_ok=True)
        (scratch / "shards").rename(out)
    finally:
        shutil.rmtree(scratch)
