"""JSON Lines, an array of records, or objects one after another; all in a stream."""

import json
import re
from collections.abc import Iterator
from typing import Any

from .errors import InputError

LONGEST_RECORD = 1 << 28
_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined keep their byte-order marks.


class JsonRecords:
    """`line` is where the last record began."""

    def __init__(self, name: object, blocks: Iterator[str]) -> None:
        self._name, self._blocks = name, blocks
        self._text, self._at, self._start = "", 0, 0
        self._lines_before = 0

    @property
    def line(self) -> int:
        return self._lines_before + self._text.count("\n", 0, self._start) + 1

    def __iter__(self) -> Iterator[Any]:
        if self._next_character() != "[":
            while self._next_character():
                yield self._value()
            return
        self._at += 1
        while self._next_character() != "]":
            yield self._value()
            if self._next_character() not in (",", "]"):
                raise self._fault("the array lacks a comma or its end")
            self._at += self._text[self._at] == ","
        self._at += 1
        if self._next_character():
            raise self._fault("more follows the array; each line should be an object, as in {...}")

    def _next_character(self) -> str:
        while (at := _SPACE.match(self._text, self._at).end()) == len(self._text):  # type: ignore[union-attr]
            self._at = self._start = at
            if not self._read_more():
                return ""
        self._at = self._start = at
        return self._text[at]

    def _value(self, decode: Any = json.JSONDecoder().raw_decode) -> Any:  # noqa: B008
        while True:
            try:
                value, self._at = decode(self._text, self._at)
                return value
            except json.JSONDecodeError as error:
                # No token spans a line, so more text cannot mend a fault before a newline.
                if self._text.find("\n", error.pos) >= 0 or not self._read_more():
                    raise self._fault(error.msg.removesuffix(" at")) from None
            except (ValueError, RecursionError) as error:
                raise self._fault(str(error)) from None

    def _read_more(self) -> bool:
        """It doubles what is held, so that a long record is parsed only a few times."""
        held = self._text[self._at :]
        if len(held) > LONGEST_RECORD:
            raise self._fault(f"it is longer than the limit of {LONGEST_RECORD:,} characters")
        parts, size = [held], 0
        for block in self._blocks:
            parts.append(block)
            if (size := size + len(block)) > len(held):
                break
        self._lines_before += self._text.count("\n", 0, self._at)
        self._text, self._at, self._start = "".join(parts), 0, 0
        return size > 0

    def _fault(self, cause: str) -> InputError:
        return InputError(
            f"{self._name}, line {self.line} is not one JSON object: {cause}. If the file holds "
            "something else, give --format"
        )
