"""Renders conversations with a model's chat template, and finds the assistant's turns in the text.

Few templates mark those turns, and some rewrite earlier ones, so a prefix of a conversation need
not render as a prefix of the whole. The turns are found by rendering again with markers in place.
"""

import os
import re
from pathlib import Path
from typing import Any

from .documents import Span
from .errors import InputError, first_line_of, import_for

Message = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"} | {
    role: role
    for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")
}
# A template's filters, such as upper, trim and tojson, leave it as it is.
_MARKER = "9LOCKSTEP7TURN5MARKER3"


def messages_in(turns: list[Any]) -> list[Message]:
    """Takes OpenAI's form, and ShareGPT's."""
    messages = []
    for number, turn in enumerate(turns, 1):
        # A table gives each message the fields of all.
        message = _without_nulls(turn) if isinstance(turn, dict) else {}
        role = message.get("role", message.get("from"))
        if not isinstance(role, str) or role.strip().lower() not in _ROLES:
            raise InputError(
                f"message {number} needs a 'role' such as user or assistant, not {role!r:.40}"
            )
        content = message.get("content", message.get("value"))
        if content is None and not ({"content", "value", "tool_calls"} & turn.keys()):
            raise InputError(f"message {number} has no 'content'; it has {', '.join(turn)}")
        if isinstance(content, list):  # Of parts, which may be images.
            parts: list[Any] = [
                part.get("text") if isinstance(part, dict) else part for part in content
            ]
            content = "".join(parts) if all(isinstance(part, str) for part in parts) else parts
        if not isinstance(content, str | None):
            raise InputError(f"the content of message {number} is not text")
        messages.append(message | {"role": _ROLES[role.strip().lower()], "content": content or ""})
    return messages


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


class ChatTemplate:
    def __init__(self, model: str) -> None:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        transformers = import_for("conversations", "transformers", "transformers jinja2")
        import_for("conversations", "jinja2", "jinja2")
        path = Path(model)
        if path.exists():
            name, revision = str(path.parent if path.is_file() else path), ""
        else:
            name, _, revision = model.partition("@")
        try:
            self._renderer = transformers.AutoTokenizer.from_pretrained(
                name, revision=revision or "main", trust_remote_code=False
            )
        except Exception as error:
            raise InputError(
                f"--model: transformers cannot load {model}: {first_line_of(error)}"
            ) from None
        if not self._renderer.chat_template:
            raise InputError(
                f"--model: {model} has no chat template, which conversations need; take its "
                "instruction-tuned model, or put a chat_template.jinja in its folder"
            )
        self._model = model
        self.tokenizer = self._renderer.backend_tokenizer
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        special = sorted(self._renderer.get_added_vocab(), key=len, reverse=True)
        self._special = [token for token in special if token.strip()]
        self._end_of_turn = re.compile(
            rf"\s*(?:{'|'.join(map(re.escape, self._special)) or '(?!)'})"
        )

    def render(self, messages: list[Message], tools: Any = None) -> tuple[str, list[Span]]:
        """The text, and the spans of the assistant's turns with the tokens that end them."""
        turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        text = self._apply(messages, tools)
        between = self._apply(_marked(messages, turns), tools).split(_MARKER)
        if len(between) != len(turns) + 1:
            raise self._refusal(f"it shows {len(between) - 1} of {len(turns)} assistant turn(s)")
        spans: list[Span] = []
        end = 0
        for turn, before, after in zip(turns, between, between[1:], strict=False):
            content = messages[turn]["content"]
            span = _between(text, end, before, content, after)
            span = span or self._changed_by(text, messages, tools, turn)
            if span[0] < end:
                raise self._refusal("it reorders the turns")
            end = span[1]
            spans.append((span[0], self._end_of(text, end)))
        return text, spans

    def prompt_for_answer(self, messages: list[Message]) -> str:
        return self._apply(messages, None, add_generation_prompt=True)

    def _apply(self, messages: list[Message], tools: Any, **options: bool) -> str:
        try:
            return str(
                self._renderer.apply_chat_template(messages, tools=tools, tokenize=False, **options)
            )
        except Exception as error:  # A template is a program.
            raise InputError(
                f"the chat template of {self._model} fails: {first_line_of(error)}"
            ) from None

    def _changed_by(self, text: str, messages: list[Message], tools: Any, turn: int) -> Span:
        """For a turn that the template rewrites, as it does with reasoning and with tool calls."""
        before, _, after = self._apply(_marked(messages, [turn]), tools).partition(_MARKER)
        begin = _common_length(text, before)
        end = len(text) - _common_length(text[begin:][::-1], after[::-1])
        # The template may put into every turn what this one's content begins with.
        content = messages[turn]["content"].strip()
        return min(begin, end - len(content)) if text.endswith(content, 0, end) else begin, end

    def _end_of(self, text: str, end: int) -> int:
        if closing := self._end_of_turn.match(text, end):
            return closing.end()
        # A tool call may have its own, of which the marker's took the last characters.
        for token in self._special:
            start = text.find(token, max(end - len(token) + 1, 0), end + len(token) - 1)
            if start >= 0:
                return start + len(token)
        raise self._refusal("no special token ends an assistant's turn")

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"the turns cannot be told apart in the chat template of {self._model}, since {cause}. "
            "Render the text yourself, and give --prompt-field and --field"
        )


def _common_length(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


def _marked(messages: list[Message], turns: list[int]) -> list[Message]:
    marked = list(messages)
    for turn in turns:
        marked[turn] = {"role": "assistant", "content": _MARKER}
    return marked


def _between(text: str, start: int, before: str, content: str, after: str) -> Span | None:
    """The span of the content, or of what is left of it, if `before` is at `start`."""
    if not text.startswith(before, start):
        return None
    begin = start + len(before)
    for kept in (content, content.strip()):
        if text.startswith(kept, begin) and text.startswith(after, begin + len(kept)):
            return begin, begin + len(kept)
    end = text.find(after, begin) if after else -1
    return (begin, end) if end >= 0 and text[begin:end] in content else None
