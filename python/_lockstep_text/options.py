"""The command line of lockstep-tokenize."""

import argparse
import codecs
import re
from decimal import Decimal
from pathlib import Path

from .errors import InputError
from .files import FORMATS

_DESCRIPTION = """Turns text, tables of records or conversations into token shards for `lockstep
train`, with a model's own tokenizer. A text file is one document, and so is each record."""
_TEXT_FORMATS = {"text", "jsonl", "json", "csv", "tsv"}
# The formats to which an option can apply.
_SCOPES = {
    "field": set(FORMATS) - {"text"},
    "prompt_field": set(FORMATS) - {"text"},
    "encoding": _TEXT_FORMATS,
    "delimiter": {"csv", "tsv"},
    "no_quoting": {"csv", "tsv"},
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("lockstep-tokenize", description=_DESCRIPTION)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="PATH", help="files, folders or globs, compressed or not")
    add(
        "--model",
        required=True,
        type=_with_home,
        help="a Hugging Face folder or name, or a tokenizer.json",
    )
    add("--out", type=_with_home, help="a new folder for the shards")
    add("--field", help="of records (default: text, or else messages)")
    add("--prompt-field", help="comes before --field, and is left out of the loss")
    add("--no-eos", action="store_true", help="add no end-of-text token")
    add("--shard-tokens", type=_count, default=10**8, help="default: 100M")
    add("--format", choices=FORMATS, help="of all files (default: by their suffixes)")
    add("--split", help="of a data set that has several, such as train")
    add("--encoding", type=_encoding, help="of text, JSON and CSV (default: UTF-8)")
    add("--delimiter", type=_delimiter, help="of CSV (default: the one in its header)")
    add("--no-quoting", action="store_true", help="quotation marks in CSV are plain text")
    add("--preview", type=_count, metavar="N", help="print N records, with «targets» marked")
    options = parser.parse_args()
    if options.out is None and not options.preview:
        parser.error("--out is required, unless there is a --preview")
    return options


def require_options_apply(options: argparse.Namespace, formats: set[str], example: object) -> None:
    for name, scope in _SCOPES.items():
        if getattr(options, name) and not formats & scope:
            kinds = " and ".join(sorted(FORMATS[format] for format in formats))
            raise InputError(
                f"--{name.replace('_', '-')} cannot apply, since {example} is read as {kinds}; "
                "if it holds something else, give --format"
            )


def _with_home(path: str) -> str:
    return str(Path(path).expanduser()) if path.startswith("~/") else path


def _count(text: str) -> int:
    parts = re.fullmatch(r"([-+]?\d+(?:_\d+)*)(?:(\.\d+)?(?:[eE]\+?(\d\d?)|([kKMBT])))?", text)
    if parts:
        zeros = 3 * (1 + "KMBT".index(parts[4].upper())) if parts[4] else int(parts[3] or 0)
        if (value := Decimal(parts[1] + (parts[2] or "")).scaleb(zeros)) == int(value):
            return int(value)
    raise argparse.ArgumentTypeError(f"takes a whole number, such as 5000, 5k or 5e3, not '{text}'")


def _encoding(name: str) -> str:
    try:
        "".encode(name)
        codecs.lookup(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"there is no encoding named {name}") from None
    return name


def _delimiter(text: str) -> str:
    if text in ("\\t", "tab"):
        return "\t"
    if len(text) != 1 or text in '"\r\n':
        raise argparse.ArgumentTypeError(f"takes one character, or tab, not '{text}'")
    return text
