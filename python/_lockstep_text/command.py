"""lockstep-tokenize: reads, encodes and writes, all in a stream."""

import argparse
import dataclasses
import gc
import io
import itertools
import signal
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .codec import serve
from .documents import Content, Piece
from .encoders import ConversationEncoder, Encoded, Encoder, TextEncoder, vocabulary_size
from .errors import InputError, printable
from .files import Listing, format_of, list_files
from .model_files import TokenizerFile
from .options import parse_options, require_options_apply
from .reader import FileCounts, Reader, ReadOptions
from .shards import Origin, ShardWriter, whole_or_absent

_BATCH_CHARACTERS, _BATCH_PIECES = 1 << 20, 1 << 13
_MOST_LISTED = 20

Batch = list[tuple[Piece, FileCounts]]


class Job:
    def __init__(self, options: argparse.Namespace, listing: Listing, file: TokenizerFile) -> None:
        fields = dataclasses.fields(ReadOptions)
        self.reader = Reader(ReadOptions(*(getattr(options, field.name) for field in fields)))
        self._options, self._file = options, file
        pieces = self.reader.read(listing.files)
        first = next(pieces, None)
        if first is None or self.reader.content is None:
            raise InputError(f"there is no text in {' '.join(options.inputs)}")
        self._pieces = itertools.chain([first], pieces)
        self._content = self.reader.content
        self._encoder = self._make_encoder()

    def _make_encoder(self) -> Encoder:
        if self._content is not Content.CONVERSATIONS:
            return TextEncoder(
                self._file, not self._options.no_eos, self._content is Content.ANSWERS
            )
        if self._options.no_eos:
            raise InputError("--no-eos cannot apply to conversations, which get no further token")
        return ConversationEncoder(self.reader.template.tokenizer)

    def preview(self, records: int) -> None:
        for piece, _ in self._pieces:
            if piece.is_first:
                [(ids, digits)] = self._encoder.finish([piece], self._encoder.tokenize([piece]))
                print(
                    self._marked((ids, digits or b"1" * len(ids))),
                    end="\n\n" if piece.is_last else " ...\n\n",
                )
                if (records := records - 1) <= 0:
                    return

    def _marked(self, encoded: Encoded) -> str:
        ids, digits = encoded
        parts = []
        for digit, run in itertools.groupby(
            zip(b"0" + digits[1:], ids, strict=False), lambda pair: pair[0]
        ):
            text = self._encoder.tokenizer.decode([id for _, id in run], skip_special_tokens=False)
            parts.append(f"«{text}»" if digit == ord("1") else text)
        return printable("".join(parts))

    def write(self, folder: Path, progress: Any) -> ShardWriter:
        name = self._file.model
        origin = Origin(
            self._content,
            vocabulary_size(self._encoder.tokenizer),
            self._file.vocabulary_hash(),
            # A folder's path would mean nothing where the shards are copied to.
            "/".join(Path(name).absolute().parts[-2:]) if Path(name).exists() else name,
        )
        writer = ShardWriter(folder, origin, self._options.shard_tokens)
        for batch, encoded in self._encoded(_batches_of(self._pieces)):
            for (piece, counts), (ids, digits) in zip(batch, encoded, strict=True):
                writer.add(ids, digits, piece.is_first)
                counts.tokens += len(ids)
            writer.flush()
            progress.update(self.reader.bytes_read - progress.n)
        writer.flush(is_end=True)
        return writer

    def _encoded(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Iterator[Encoded]]]:
        """The library works on one batch while this thread writes the last and reads the next."""
        waiting: list[tuple[Batch, list[Piece], Future[list[Any]]]] = []
        with ThreadPoolExecutor(1) as library:
            for batch in itertools.chain(batches, [[]]):
                pieces = [piece for piece, _ in batch]
                waiting.append((batch, pieces, library.submit(self._encoder.tokenize, pieces)))
                if len(waiting) > 1:
                    batch, pieces, encodings = waiting.pop(0)
                    yield batch, self._encoder.finish(pieces, encodings.result())


def _batches_of(pieces: Iterable[tuple[Piece, FileCounts]]) -> Iterator[Batch]:
    batch, size = [], 0
    for each in pieces:
        batch.append(each)
        size += len(each[0].text)
        if size >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PIECES:
            yield batch
            batch, size = [], 0
    yield batch


def _report(reader: Reader, listing: Listing, writer: ShardWriter, out: str) -> None:
    def list_some(lines: list[str]) -> None:
        rest = len(lines) - _MOST_LISTED
        for line in lines[:_MOST_LISTED] + [f"and {rest:,} more"] * (rest > 0):
            print(printable(line))

    list_some([f"read {reader.describe(counts)}" for counts in reader.counts])
    list_some([f"passed over {file}" for file in listing.passed_over])
    for notice in reader.notices:
        print(f"lockstep-tokenize: notice: {notice}", file=sys.stderr)
    records = sum(counts.records - counts.empty for counts in reader.counts)
    targets = "" if reader.content is Content.TEXT else f", with {writer.targets:,} targets"
    print(f"{records:,} document(s) from {len(reader.counts):,} file(s){targets}")
    print(printable(f"{writer.written:,} tokens in {writer.shards} shard(s): {out}"))


def _run(options: argparse.Namespace) -> None:
    out = None if options.out is None else Path(options.out).resolve()
    if out and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out: {options.out} exists; choose a new or empty folder")
    if not 0 < options.shard_tokens < 1 << 31:
        raise InputError(f"--shard-tokens must be from 1 to 2^31 - 1, not {options.shard_tokens}")
    listing = list_files(options.inputs, options.split)
    formats = {options.format or format_of(file) for file in listing.files}
    if None not in formats:  # An archive's name says nothing.
        require_options_apply(options, set(map(str, formats)), listing.files[0])
    file = TokenizerFile(options.model)
    if options.preview:
        Job(options, listing, file).preview(options.preview)
    if out is None:
        return
    size = sum(each.stat().st_size for each in listing.files)
    with (
        whole_or_absent(out) as folder,
        tqdm(total=size, unit="B", unit_scale=True, disable=None) as progress,
    ):
        job = Job(options, listing, file)
        gc.freeze()  # Otherwise each full collection walks the vocabulary.
        writer = job.write(folder, progress)
        require_options_apply(options, {c.format for c in job.reader.counts}, listing.files[0])
        if writer.written == 0:
            raise InputError(f"there is no text in {' '.join(options.inputs)}")
    _report(job.reader, listing, writer, options.out)


def _stop(number: int, _frame: object) -> None:
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.SIG_IGN)  # A second one would break off the cleaning up.
    sys.exit(128 + number)


def main() -> int:
    if sys.argv[1:] == ["--codec"]:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends with its input.
        return serve()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _stop)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _run(parse_options())
    except (InputError, OSError) as error:
        print(printable(f"lockstep-tokenize: error: {error}"), file=sys.stderr)
        return 2
    return 0
