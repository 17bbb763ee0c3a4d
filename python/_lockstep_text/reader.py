"""From files to pieces of documents, with a count of what was read."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from .arrow_records import ArrowRecords
from .chat import ChatTemplate, messages_in
from .csv_records import CsvRecords
from .documents import Content, Piece, cut, pieces_of
from .errors import InputError
from .files import FORMATS, format_of
from .json_records import JsonRecords
from .streams import Stream, naming_damage, streams_in, with_unix_newlines

_USUAL_FIELDS = ("text", "messages", "conversations")
_LOOKS_LIKE_RECORDS = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class ReadOptions:
    model: str
    format: str | None
    field: str | None
    prompt_field: str | None
    encoding: str | None
    delimiter: str | None
    no_quoting: bool


@dataclass
class FileCounts:
    name: PurePath
    format: str
    records: int = 0
    empty: int = 0
    tokens: int = 0


class Reader:
    """`content` is known once the first piece has come."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._fields = (options.field,) if options.field else _USUAL_FIELDS
        self.content: Content | None = None
        self.counts: list[FileCounts] = []
        self.notices: set[str] = set()
        self._file: Any = None
        self._bytes_before = 0

    @functools.cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self._options.model)

    @property
    def bytes_read(self) -> int:
        is_open = self._file is not None and not self._file.closed
        return self._bytes_before + (self._file.tell() if is_open else 0)

    def read(self, paths: list[Path]) -> Iterator[tuple[Piece, FileCounts]]:
        for path in paths:
            with naming_damage(path), path.open("rb") as self._file:
                for stream in streams_in(path, self._file):
                    format = self._options.format or format_of(PurePath(stream.name.name))
                    self.counts.append(counts := FileCounts(stream.name, format or "text"))
                    if counts.format == "text":
                        pieces = self._of_text(stream, counts, is_stated=format is not None)
                    else:
                        pieces = self._of_records(stream, counts)
                    yield from zip(pieces, itertools.repeat(counts))
                self._bytes_before += path.stat().st_size

    def _blocks_of(self, stream: Stream) -> Iterator[str]:
        return stream.text(self._options.encoding or "utf-8")

    def _of_text(self, stream: Stream, counts: FileCounts, is_stated: bool) -> Iterator[Piece]:
        for piece in cut(with_unix_newlines(self._blocks_of(stream))):
            if piece.is_first:
                if self._options.prompt_field:
                    raise InputError(
                        f"--prompt-field needs records, and {stream.name} is text; see --format"
                    )
                if not is_stated and _LOOKS_LIKE_RECORDS.match(piece.text):
                    raise InputError(
                        f"{stream.name} seems to hold JSON, and its name does not say; give "
                        "--format jsonl, or --format text"
                    )
                self._note_content(Content.TEXT, lambda: str(stream.name))
                counts.records = 1
            yield piece

    def _records_in(self, stream: Stream, format: str) -> JsonRecords | CsvRecords | ArrowRecords:
        options = self._options
        if format in ("jsonl", "json"):
            return JsonRecords(stream.name, self._blocks_of(stream))
        if format in ("csv", "tsv"):
            delimiters = options.delimiter or (",;\t|" if format == "csv" else "\t,;|")
            blocks = self._blocks_of(stream)
            return CsvRecords(stream.name, blocks, self._fields, delimiters, not options.no_quoting)
        wanted = [*self._fields, options.prompt_field or "tools"]
        return ArrowRecords(stream, format == "parquet", wanted)

    def _of_records(self, stream: Stream, counts: FileCounts) -> Iterator[Piece]:
        records = self._records_in(stream, counts.format)
        unit = "row" if isinstance(records, ArrowRecords) else "line"
        # The usual case is spelled out, since it must keep up with the tokenizer.
        field = None if self._options.prompt_field else self._fields[0]
        is_csv = isinstance(records, CsvRecords)
        for outer in records:
            text = outer.get(field) if field and type(outer) is dict and not is_csv else None
            if (
                type(text) is str
                and text.isascii()
                and text
                and counts.records > counts.empty
                and self.content is Content.TEXT
            ):
                counts.records += 1
                yield from pieces_of(text)
                continue
            for record in self._unwrapped(outer) if counts.format == "json" else [outer]:
                try:
                    content, pieces = self._document_in(record, is_csv)
                except InputError as error:
                    raise InputError(f"{stream.name}, {unit} {records.line}: {error}") from None
                counts.records += 1
                counts.empty += not pieces
                if pieces:
                    self._note_content(content, lambda: f"{stream.name}, {unit} {records.line}")
                yield from pieces

    def _unwrapped(self, value: Any) -> list[Any]:
        """The records of such as {"version": 1, "data": [...]}."""
        if not isinstance(value, dict) or _key_in(value, self._fields):
            return [value]
        lists = [each for each in value.values() if isinstance(each, list) and each]
        fitting = [
            each for each in lists if isinstance(each[0], dict) and _key_in(each[0], self._fields)
        ]
        return fitting[0] if len(fitting) == 1 else [value]

    def _document_in(self, record: Any, is_csv: bool) -> tuple[Content, list[Piece]]:
        if isinstance(record, str | None) and not self._options.prompt_field:
            record = {self._fields[0]: record}
        key = _required_key(record, self._fields, "--field")
        value = record[key]
        if is_csv and key.casefold() in _USUAL_FIELDS[1:]:
            value = _parsed(value or "[]", key)
        if isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
            return Content.CONVERSATIONS, self._conversation_in(record, value)
        if not self._options.field and isinstance(record.get("messages"), list):
            self.notices.add(
                "records have 'text' and 'messages'; --field messages would take the latter"
            )
        text = _text_of(value, key)
        if not self._options.prompt_field:
            return Content.TEXT, pieces_of(text) if text else []
        key = _required_key(record, [self._options.prompt_field], "--prompt-field")
        prompt = _text_of(record[key], key)
        whole = prompt + text
        if value is None or not whole:
            return Content.ANSWERS, []
        pieces = pieces_of(whole, [(len(prompt), len(whole))])
        # An empty answer still teaches the end-of-text token.
        last = pieces[-1]
        pieces[-1] = last if last.targets else last._replace(targets=[(len(last.text),) * 2])
        return Content.ANSWERS, pieces

    def _conversation_in(self, record: dict[str, Any], turns: list[Any]) -> list[Piece]:
        if self._options.prompt_field:
            raise InputError(
                "--prompt-field cannot apply to a conversation, whose roles say what is learned"
            )
        messages = messages_in(turns)
        if all(message["role"] != "assistant" for message in messages):
            return []
        tools = record.get("tools") or None
        text, targets = self.template.render(
            messages, _parsed(tools, "tools") if isinstance(tools, str) else tools
        )
        return pieces_of(_text_of(text, "messages"), targets)

    def _note_content(self, content: Content, place: Callable[[], str]) -> None:
        if self.content not in (None, content):
            raise InputError(
                f"{place()} holds {content.name.lower()}, unlike the records before it. Tokenize "
                "each kind by itself, and mix them by --data-weights of `lockstep train`"
            )
        self.content = content

    def describe(self, counts: FileCounts) -> str:
        empty = f" ({counts.empty:,} with nothing to learn passed over)" if counts.empty else ""
        kind = "conversation(s)" if self.content is Content.CONVERSATIONS else "record(s)"
        records = "" if counts.format == "text" else f" {counts.records:,} {kind}{empty},"
        return f"{counts.name}: {FORMATS[counts.format]},{records} {counts.tokens:,} tokens"


def _key_in(record: dict[str, Any], fields: Any) -> str | None:
    """The first with a value, since a table gives each record all fields. Case counts least."""
    keys = [field for field in fields if field in record] or [
        key for field in fields for key in record if key.strip().casefold() == field.casefold()
    ]
    return next((key for key in keys if record[key] is not None), keys[0] if keys else None)


def _required_key(record: Any, fields: Any, option: str) -> str:
    if not isinstance(record, dict):
        raise InputError(f"the record is a {type(record).__name__}, and not an object with fields")
    if (key := _key_in(record, fields)) is None:
        wanted = " or ".join(f"'{field}'" for field in fields[:2])
        raise InputError(
            f"there is no field {wanted} (see {option}); it has {', '.join(record) or 'none':.300}"
        )
    return key


def _text_of(value: Any, key: str) -> str:
    if not isinstance(value, str | None):
        raise InputError(
            f"'{key}' holds {value!r:.40}, which is neither text nor a list of messages"
        )
    if value and _SURROGATE.search(value):
        raise InputError("it holds half of a surrogate pair, which is no character")
    return value or ""


def _parsed(cell: str, key: str) -> Any:
    try:
        return json.loads(cell)
    except (ValueError, RecursionError) as error:
        raise InputError(f"'{key}' is not JSON: {error}") from None
