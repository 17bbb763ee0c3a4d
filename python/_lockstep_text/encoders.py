"""From pieces of documents to token ids, and to which of those are targets."""

import bisect
import json
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, Protocol

from tokenizers import Tokenizer

from .documents import Piece
from .errors import InputError
from .model_files import TokenizerFile, model_file, settings_in

# A piece's ids, and for each the digit 1 if it is a target. Plain text has no digits.
Encoded = tuple[list[int], bytes]


class Encoder(Protocol):
    tokenizer: Any

    def tokenize(self, pieces: list[Piece]) -> list[Any]:
        """The library's part, which releases the GIL."""

    def finish(self, pieces: list[Piece], encodings: list[Any]) -> Iterator[Encoded]: ...


class _Continuations:
    """Some tokenizers mark the start of a text, so a later piece is put after a newline."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._newline = self._encode("\n").ids

    def _encode(self, text: str) -> Any:
        return self.tokenizer.encode(text, add_special_tokens=False)

    @staticmethod
    def _texts_of(pieces: list[Piece]) -> list[str]:
        return [piece.text if piece.is_first else "\n" + piece.text for piece in pieces]

    def _without_newline(self, text: str, encoding: Any) -> tuple[Any, int]:
        """An encoding of a later piece, and how many of its tokens are the newline's."""
        if encoding.ids[: len(self._newline)] == self._newline:
            return encoding, len(self._newline)
        return self._encode(text), 0


class TextEncoder(_Continuations):
    """Adds the tokenizer's own special tokens and the end-of-text token, if a text lacks them."""

    def __init__(self, file: TokenizerFile, with_end: bool, has_prompts: bool) -> None:
        # The file may ask to cut or pad each document.
        settings = file.settings | {"truncation": None, "padding": None}
        try:
            loaded = Tokenizer.from_str(json.dumps(settings))
            # From version 1 on, only a compiled tokenizer encodes.
            super().__init__(loaded.compile() if hasattr(loaded, "compile") else loaded)
        except Exception as error:  # The library raises no narrower type.
            raise InputError(f"{file.path} is no tokenizer: {error}") from None
        # Before version 1, the plain call also works out offsets.
        self._encode_batch = getattr(
            self.tokenizer, "encode_batch_fast", self.tokenizer.encode_batch
        )
        self._has_prompts = has_prompts

        plain, wrapped = self._encode("a").ids, self.tokenizer.encode("a").ids
        start = wrapped.index(plain[0]) if plain else 0
        self._opening: list[int] = wrapped[:start]
        self._closing: list[int] = wrapped[start + len(plain) :]
        if with_end and self._closing[-1:] != [end := end_of_text(self.tokenizer, file.model)]:
            self._closing.append(end)

    def tokenize(self, pieces: list[Piece]) -> list[Any]:
        texts = self._texts_of(pieces)
        if self._has_prompts:  # The prompts follow, alone.
            texts += [
                text[: len(text) - len(piece.text) + piece.targets[0][0]] if piece.targets else ""
                for text, piece in zip(texts, pieces, strict=True)
            ]
        encodings: list[Any] = self._encode_batch(texts, add_special_tokens=False)
        return encodings

    def finish(self, pieces: list[Piece], encodings: list[Any]) -> Iterator[Encoded]:
        opening, closing = self._opening, self._closing
        for number, (text, is_first, is_last, targets) in enumerate(pieces):
            if is_first:
                ids, dropped = encodings[number].ids, 0
            else:
                encoding, dropped = self._without_newline(text, encodings[number])
                ids = encoding.ids
            unlearned = 0
            if self._has_prompts:
                prompt = encodings[len(pieces) + number].ids if targets else ids
                if targets and not is_first and not dropped:
                    prompt = self._encode(text[: targets[0][0]]).ids
                unlearned = max(_common_length(prompt, ids) - dropped, 0)
            if dropped:
                del ids[:dropped]
            if opening and is_first and ids[: len(opening)] != opening:
                ids, unlearned = opening + ids, unlearned + len(opening)
            if closing and is_last:
                if closing[0] in ids[-4:]:
                    self._drop_own_closing(ids)
                ids += closing
            yield (
                ids,
                (b"0" * unlearned).ljust(len(ids), b"1")[: len(ids)] if self._has_prompts else b"",
            )

    def _drop_own_closing(self, ids: list[int]) -> None:
        """With the newline that ends a typed file."""
        end = len(ids) - ids[::-1].index(self._closing[0]) - 1
        rest = [id for id in ids[end:] if id not in self._closing]
        if not self.tokenizer.decode(rest, skip_special_tokens=False).strip():
            del ids[end:]


class ConversationEncoder(_Continuations):
    """Adds no token. One that has a character of a target is a target."""

    def tokenize(self, pieces: list[Piece]) -> list[Any]:
        texts = self._texts_of(pieces)
        encodings: list[Any] = self.tokenizer.encode_batch(texts, add_special_tokens=False)
        return encodings

    def finish(self, pieces: list[Piece], encodings: list[Any]) -> Iterator[Encoded]:
        for piece, encoding in zip(pieces, encodings, strict=True):
            dropped = 0
            if not piece.is_first:
                encoding, dropped = self._without_newline(piece.text, encoding)
            offsets, shift = encoding.offsets, int(dropped > 0)
            digits = bytearray(b"0" * len(offsets))
            for begin, end in piece.targets:
                first = bisect.bisect_right(offsets, begin + shift, key=itemgetter(1))
                last = bisect.bisect_left(offsets, end + shift, key=itemgetter(0))
                digits[first:last] = b"1" * (last - first)
            yield encoding.ids[dropped:], bytes(digits[dropped:])


def end_of_text(tokenizer: Any, model: str) -> int:
    token = settings_in(model_file(model, "tokenizer_config.json")).get("eos_token")
    token = token.get("content") if isinstance(token, dict) else token
    found = tokenizer.token_to_id(token) if isinstance(token, str) else None
    if found is None:
        found = settings_in(model_file(model, "config.json")).get("eos_token_id")
    if isinstance(found, list) and found:
        found = found[0]
    if not isinstance(found, int) or not 0 <= found < vocabulary_size(tokenizer):
        raise InputError(f"--model: {model} names no end-of-text token; give --no-eos")
    return found


def vocabulary_size(tokenizer: Any) -> int:
    return int(max(tokenizer.get_vocab().values())) + 1


def _common_length(prompt: list[int], ids: list[int]) -> int:
    """A token that spans the prompt's end is thus learned."""
    length = len(prompt)
    while ids[:length] != prompt[:length]:
        length -= 1
    return length
