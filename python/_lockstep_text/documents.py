"""Documents as the encoders take them: in pieces, so that a long one needs no more memory."""

import enum
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

PIECE_CHARACTERS = 1 << 16
# No token spans these places: before a lone space, and after a lone newline.
_SAFE_CUT = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\S)")

Span = tuple[int, int]


class Content(enum.IntEnum):
    """As shards state it."""

    TEXT = 0
    ANSWERS = 1
    CONVERSATIONS = 2


class Piece(NamedTuple):
    text: str
    is_first: bool = True
    is_last: bool = True
    targets: Sequence[Span] = ()
    """The characters that are learned, unless the content is plain text."""


def cut(blocks: Iterable[str]) -> Iterator[Piece]:
    """One document. The cuts do not depend on the blocks' sizes."""
    text, is_first = "", True
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start >= 2 * PIECE_CHARACTERS:
            limit = start + 2 * PIECE_CHARACTERS - 1
            safe = _SAFE_CUT.search(text, start + PIECE_CHARACTERS, limit)
            end = safe.start() if safe else limit
            yield Piece(text[start:end], is_first, is_last=False)
            start, is_first = end, False
        text = text[start:]
    if text:
        yield Piece(text, is_first)


def pieces_of(text: str, targets: Sequence[Span] = ()) -> list[Piece]:
    if len(text) < 2 * PIECE_CHARACTERS:
        return [Piece(text, True, True, targets)]
    pieces, start = [], 0
    for piece in cut([text]):
        end = start + len(piece.text)
        own = [
            (max(a - start, 0), min(b, end) - start) for a, b in targets if a < end and b > start
        ]
        pieces.append(piece._replace(targets=own))
        start = end
    return pieces
