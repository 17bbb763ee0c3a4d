#!/usr/bin/env python3
"""Turns text or JSON Lines into token shards for `lockstep train`, with a model's own tokenizer.

A text file is one document, and so is each line of a .jsonl. Each gets the special tokens that
the tokenizer adds, and then the end-of-text token.
"""

import argparse
import glob
import json
import os
import re
import shutil
import struct
import sys
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

try:
    from tokenizers import Tokenizer
    from tqdm import tqdm
except ImportError as missing:
    sys.exit(f"lockstep-tokenize: error: {missing}; run `pip install tokenizers tqdm`")

PIECE_CHARACTERS = 1 << 16
BATCH_CHARACTERS = 1 << 22
HEADER_BYTES = 1024
# No token spans these places: before a lone space, and after a lone newline.
SAFE_CUT = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\S)")
FOREIGN_FORMATS = {
    rb"\x1f\x8b": "is compressed with gzip; unpack it first",
    rb"\x28\xb5\x2f\xfd": "is compressed with Zstandard; unpack it first",
    rb"PK\x03\x04": "is a zip archive; unpack it first",
    rb"PAR1\x15": "is a Parquet table; export its text as JSON Lines",
    rb"\x80[\x02-\x05]": "is a Python pickle; export its text as JSON Lines",
    rb"\xff\xfe|\xfe\xff": "is UTF-16 text; save it as UTF-8",
    rb"version https://git-lfs": "is a Git LFS pointer; fetch the file with `git lfs pull`",
    rb"[^\0]*\0": "is binary data or tokens, and not text",
}


class InputError(Exception):
    pass


@dataclass
class Piece:
    """A document, or part of a long one."""

    text: str
    is_first: bool = True
    is_last: bool = True
    prompt_length: int = 0


def model_file(model: str, name: str) -> Path | None:
    path = Path(model)
    if path.is_file():
        file = path if name == "tokenizer.json" else path.with_name(name)
    elif path.is_dir():
        file = path / name
    else:
        try:
            from huggingface_hub import hf_hub_download
            from huggingface_hub.errors import EntryNotFoundError
        except ImportError as error:
            raise InputError(f"--model: {model} is no file or folder, and {error}") from None
        repository, _, revision = model.partition("@")
        try:
            file = Path(hf_hub_download(repository, name, revision=revision or None))
        except EntryNotFoundError:
            return None
        except Exception as error:
            cause = str(error).strip().splitlines()[0]
            raise InputError(f"--model: {model} is no folder, nor to be had: {cause}") from None
    return file if file.exists() else None


def settings_in(file: Path | None) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_text(encoding="utf-8-sig"))) if file else {}
    except (TypeError, ValueError) as error:
        raise InputError(f"{file} is no JSON object: {error}") from None


class Encoder:
    def __init__(self, model: str, with_end: bool) -> None:
        file = model_file(model, "tokenizer.json")
        if file is None:
            raise InputError(
                f"--model: found no tokenizer.json for {model}; "
                "AutoTokenizer.save_pretrained() in transformers writes one"
            )
        # The file may ask to cut or pad each document.
        settings = settings_in(file) | {"truncation": None, "padding": None}
        try:
            loaded = Tokenizer.from_str(json.dumps(settings))
            # From version 1 on, only a compiled tokenizer encodes.
            self.tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # The library raises no narrower type.
            raise InputError(f"{file} is no tokenizer: {error}") from None
        self.vocabulary = max(self.tokenizer.get_vocab().values()) + 1

        [plain], wrapped = self.plain_ids(["a"]), self.tokenizer.encode("a").ids
        start = wrapped.index(plain[0]) if plain else 0
        self.opening: list[int] = wrapped[:start]
        self.closing: list[int] = wrapped[start + len(plain) :]
        if with_end and self.closing[-1:] != [end := self.end_of_text(model)]:
            self.closing.append(end)
        [self.newline] = self.plain_ids(["\n"])

    def plain_ids(self, texts: list[str]) -> list[list[int]]:
        return [one.ids for one in self.tokenizer.encode_batch(texts, add_special_tokens=False)]

    def end_of_text(self, model: str) -> int:
        token = settings_in(model_file(model, "tokenizer_config.json")).get("eos_token")
        token = token.get("content") if isinstance(token, dict) else token
        found = self.tokenizer.token_to_id(token) if isinstance(token, str) else None
        if found is None:
            found = settings_in(model_file(model, "config.json")).get("eos_token_id")
        if isinstance(found, list) and found:
            found = found[0]
        if not isinstance(found, int) or not 0 <= found < self.vocabulary:
            raise InputError(f"--model: {model} names no end-of-text token; give --no-eos")
        return found

    def encode(self, pieces: list[Piece]) -> Iterator[tuple[list[int], int]]:
        """Each piece's ids, and how many of them belong to its prompt."""
        # Some tokenizers mark the start of a text, so a later piece is put after a newline.
        texts = [piece.text if piece.is_first else "\n" + piece.text for piece in pieces]
        prompts = self.plain_ids([piece.text[: piece.prompt_length] for piece in pieces])
        for piece, ids, prompt in zip(pieces, self.plain_ids(texts), prompts, strict=True):
            # A token that spans the prompt's end is learned.
            while ids[: len(prompt)] != prompt:
                prompt.pop()
            unlearned = len(self.opening) + len(prompt)
            if piece.is_first:
                ids = self.opening + ids
            elif ids[: len(self.newline)] == self.newline:
                ids = ids[len(self.newline) :]
            else:
                [ids] = self.plain_ids([piece.text])
            yield (ids + self.closing if piece.is_last else ids), unlearned


def files_named_by(patterns: list[str]) -> list[Path]:
    files: list[Path] = []
    for pattern in patterns:
        matches = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern))  # noqa: PTH207
        before = len(files)
        for match in map(Path, matches):
            inner = glob.glob("**", root_dir=match, recursive=True) if match.is_dir() else [""]  # noqa: PTH207
            files += sorted(match / name for name in inner if not (match / name).is_dir())
        if len(files) == before:
            raise InputError(f"no file matches {pattern}")
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is not a regular file")
        with file.open("rb") as stream:
            start = stream.read(4096)
        for signature, verdict in FOREIGN_FORMATS.items():
            if re.match(signature, start):
                raise InputError(f"{file} {verdict}")
    return files


def lines_of(file: Path, progress: Any) -> Iterator[str]:
    with file.open("rb") as stream:
        for number, line in enumerate(stream, 1):
            progress.update(len(line))
            try:
                yield line.decode("utf-8-sig" if number == 1 else "utf-8").replace("\r\n", "\n")
            except UnicodeDecodeError:
                raise InputError(f"{file}, line {number} is not UTF-8; save it as that") from None


def text_pieces(lines: Iterable[str]) -> Iterator[Piece]:
    held: list[str] = []
    size, is_first = 0, True
    for line in lines:
        held.append(line)
        size += len(line)
        if size < 2 * PIECE_CHARACTERS:
            continue
        text, start = "".join(held), 0
        while len(text) - start >= 2 * PIECE_CHARACTERS:
            limit = start + 2 * PIECE_CHARACTERS - 1
            cut = SAFE_CUT.search(text, start + PIECE_CHARACTERS, limit)
            end = cut.start() if cut else limit
            yield Piece(text[start:end], is_first, is_last=False)
            start, is_first = end, False
        held, size = [text[start:]], len(text) - start
    if size:
        yield Piece("".join(held), is_first)


def json_pieces(file: Path, lines: Iterable[str], fields: list[str]) -> Iterator[Piece]:
    """`fields` names the text, after the prompt if there is one."""
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        place = f"{file}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{place} is not one JSON object: {error}") from None
        for field in fields:
            if not isinstance(record, dict) or not isinstance(record.get(field), str):
                present = ", ".join(record) if isinstance(record, dict) else "none"
                raise InputError(f"{place} has no string '{field}' (see --field); it has {present}")
        text = "".join(record[field] for field in fields)
        if re.search("[\ud800-\udfff]", text):
            raise InputError(f"{place} holds half of a surrogate pair, which is no character")
        if text:
            yield Piece(text, prompt_length=len(text) - len(record[fields[-1]]))


def batches(args: argparse.Namespace, files: list[Path], progress: Any) -> Iterator[list[Piece]]:
    fields = [args.prompt_field, args.field] if args.prompt_field else [args.field]
    batch, size = [], 0
    for file in files:
        is_json = file.suffix.lower() in (".jsonl", ".ndjson", ".json")
        if args.prompt_field and not is_json:
            raise InputError(f"--prompt-field needs JSON Lines, and {file} is no .jsonl")
        lines = lines_of(file, progress)
        for piece in json_pieces(file, lines, fields) if is_json else text_pieces(lines):
            batch.append(piece)
            size += len(piece.text)
            if size >= BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
    yield batch


class ShardWriter:
    """Writes llm.c's format; or with masks, llmq's."""

    def __init__(self, folder: Path, vocabulary: int, shard_tokens: int, masked: bool) -> None:
        self.folder, self.vocabulary, self.shard_tokens = folder, vocabulary, shard_tokens
        self.tokens = array("H" if vocabulary <= 1 << 16 and not masked else "I")
        self.masked = masked
        self.bits = bytearray()  # The digit 1 for each input whose target counts.
        self.shards = self.total = 0

    def add(self, ids: list[int], unlearned: int) -> None:
        self.tokens.extend(ids)
        if self.masked and ids:
            # The last input's target is the start of the next document.
            dropped = min(max(unlearned - 1, 0), len(ids) - 1)
            self.bits += b"0" * dropped + b"1" * (len(ids) - 1 - dropped) + b"0"
        while len(self.tokens) >= self.shard_tokens:
            self.write(self.shard_tokens)

    def header(self, count: int) -> bytes:
        if self.masked:
            fields = struct.pack("<8s5i", b"BIN.TOK\n", 2, 4, count, self.vocabulary, 1)
            return fields.ljust(HEADER_BYTES, b"*")
        kind = (20240520, 1) if self.tokens.itemsize == 2 else (20240801, 7)
        return struct.pack("<3i", *kind, count).ljust(HEADER_BYTES, b"\0")

    def write(self, count: int) -> None:
        with (self.folder / f"{self.shards:06}.bin").open("wb") as file:
            file.write(self.header(count))
            file.write(memoryview(self.tokens)[:count])
            if self.masked:
                file.write(int(self.bits[:count][::-1], 2).to_bytes((count + 7) // 8, "little"))
            file.flush()
            os.fsync(file.fileno())
        del self.tokens[:count], self.bits[:count]
        self.shards += 1
        self.total += count


def tokenize(args: argparse.Namespace) -> None:
    out = args.out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out: {args.out} exists; choose a new or empty folder")
    if not 0 < args.shard_tokens < 1 << 31:
        raise InputError(f"--shard-tokens must be from 1 to 2^31 - 1, not {args.shard_tokens}")
    files = files_named_by(args.inputs)
    encoder = Encoder(args.model, not args.no_eos)

    # The folder appears whole or not at all, so that nobody trains on a part of the corpus.
    out.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(dir=out.parent, prefix=f".{out.name}-"))
    try:
        (scratch / "shards").mkdir()
        writer = ShardWriter(
            scratch / "shards", encoder.vocabulary, args.shard_tokens, bool(args.prompt_field)
        )
        size = sum(file.stat().st_size for file in files)
        with tqdm(total=size, unit="B", unit_scale=True, disable=None) as progress:
            for batch in batches(args, files, progress):
                for ids, unlearned in encoder.encode(batch):
                    writer.add(ids, unlearned)
        if writer.tokens:
            writer.write(len(writer.tokens))
        if writer.total == 0:
            raise InputError(f"there is no text in {' '.join(args.inputs)}")
        writer.folder.rename(out)
    finally:
        shutil.rmtree(scratch)
    print(f"{writer.total:,} tokens in {writer.shards} shard(s): {args.out}")


def main() -> int:
    parser = argparse.ArgumentParser("lockstep-tokenize", description=__doc__)
    parser.add_argument("inputs", nargs="+", metavar="PATH", help="files, folders or globs")
    parser.add_argument(
        "--model", required=True, help="a Hugging Face folder or name, or a tokenizer.json"
    )
    parser.add_argument("--out", required=True, type=Path, help="a new folder for the shards")
    parser.add_argument("--field", default="text", help="of JSON Lines (default: text)")
    parser.add_argument("--prompt-field", help="comes before --field, and is left out of the loss")
    parser.add_argument("--no-eos", action="store_true", help="add no end-of-text token")
    parser.add_argument("--shard-tokens", type=int, default=10**8, help="default: 100000000")
    try:
        tokenize(parser.parse_args())
    except (InputError, OSError) as error:
        print(f"lockstep-tokenize: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
