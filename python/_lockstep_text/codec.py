"""Text to ids and back for `lockstep sample`, which sends and reads a line of JSON at a time."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from .chat import ChatTemplate
from .documents import Piece
from .encoders import TextEncoder, end_of_text, vocabulary_size
from .errors import InputError, printable
from .model_files import TokenizerFile, model_file, settings_in

_CONTEXT = 4


class Codec:
    def __init__(self, folder: str, request: dict[str, Any]) -> None:
        self._stops = _ends_named_in(folder)
        if request["chat"]:
            self._tokens = self._encode_chat(folder, request["prompt"], request["system"])
        else:
            self._tokens = self._encode_text(folder, request["prompt"])
        with contextlib.suppress(InputError):
            self._stops.add(end_of_text(self._tokenizer, folder))
        # How a token is spelled can depend on those before it. An answer starts afresh.
        self._shown = [] if request["chat"] else self._tokens[-_CONTEXT:]
        self._pending: list[int] = []

    def _encode_text(self, folder: str, text: str) -> list[int]:
        encoder = TextEncoder(TokenizerFile(folder), with_end=False, has_prompts=False)
        self._tokenizer = encoder.tokenizer
        pieces = [Piece(text or "\n", True, False, [])]
        [(ids, _)] = encoder.finish(pieces, encoder.tokenize(pieces))
        if not ids:
            raise InputError("--prompt: the tokenizer makes no token of it")
        return ids

    def _encode_chat(self, folder: str, text: str, system: str) -> list[int]:
        template = ChatTemplate(folder)
        self._tokenizer = template.tokenizer
        messages = [{"role": "system", "content": system}] * bool(system)
        messages.append({"role": "user", "content": text})
        with contextlib.suppress(InputError):  # What training takes for the end of a turn.
            whole, spans = template.render([*messages, {"role": "assistant", "content": "a"}])
            self._stops.add(self._ids_of(whole[: spans[-1][1]])[-1])
        return self._ids_of(template.prompt_for_answer(messages))

    def _ids_of(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def prompt(self) -> dict[str, Any]:
        size = vocabulary_size(self._tokenizer)
        return {"tokens": self._tokens, "vocabulary": size, "stops": sorted(self._stops)}

    def decode(self, token: int) -> str:
        self._pending.append(token)
        before, after = (
            str(self._tokenizer.decode(ids, skip_special_tokens=False))
            for ids in (self._shown, self._shown + self._pending)
        )
        if after.endswith("\ufffd") and len(self._pending) < _CONTEXT:
            return ""
        self._shown, self._pending = self._pending, []
        return after[len(before) :]


def _ends_named_in(folder: str) -> set[int]:
    """A config.json's may be a default, from another tokenizer."""
    ids = settings_in(model_file(folder, "generation_config.json")).get("eos_token_id")
    return {id for id in (ids if isinstance(ids, list) else [ids]) if isinstance(id, int)}


def serve() -> int:
    answers, sys.stdout = sys.stdout, sys.stderr  # A library may print.
    request = json.loads(sys.stdin.buffer.readline())
    with tempfile.TemporaryDirectory() as folder:
        for name, text in request["files"].items():
            Path(folder, name).write_text(text, encoding="utf-8")
        try:
            codec = Codec(folder, request)
        except InputError as error:
            message = printable(str(error).replace(folder, request["name"]))
            print(json.dumps({"error": message}), file=answers, flush=True)
            return 2
    print(json.dumps(codec.prompt()), file=answers, flush=True)
    for line in sys.stdin.buffer:
        text = codec.decode(json.loads(line)["token"])
        print(json.dumps({"text": text}), file=answers, flush=True)
    return 0
