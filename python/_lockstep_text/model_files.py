"""The files of --model: a folder, a tokenizer.json, or a name on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from .errors import InputError, first_line_of, import_for


def model_file(model: str, name: str) -> Path | None:
    path = Path(model)
    if path.is_file():
        file = path if name == "tokenizer.json" else path.with_name(name)
    elif path.is_dir():
        file = path / name
    else:
        purpose = f"--model: {model} is no file or folder"
        hub = import_for(purpose, "huggingface_hub", "huggingface_hub")
        errors = import_for(purpose, "huggingface_hub.errors", "huggingface_hub")
        repository, _, revision = model.partition("@")
        try:
            file = Path(hub.hf_hub_download(repository, name, revision=revision or None))
        except errors.EntryNotFoundError:
            return None
        except Exception as error:
            raise InputError(f"{purpose}, nor to be had: {first_line_of(error)}") from None
    return file if file.exists() else None


def settings_in(file: Path | None) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_text(encoding="utf-8-sig"))) if file else {}
    except (TypeError, ValueError) as error:
        raise InputError(f"{file} is no JSON object: {error}") from None


class TokenizerFile:
    def __init__(self, model: str) -> None:
        self.model = model
        self.path = model_file(model, "tokenizer.json")
        if self.path is None:
            raise InputError(
                f"--model: found no tokenizer.json for {model}; "
                "AutoTokenizer.save_pretrained() in transformers writes one"
            )
        self.settings = settings_in(self.path)

    def vocabulary_hash(self) -> int:
        """As docs/data.md defines it. It stays the same when transformers saves the file again."""
        vocabulary = self.settings["model"]["vocab"]
        if isinstance(vocabulary, dict):
            entries = sorted((id, token) for token, id in vocabulary.items())
        else:
            entries = [(id, token) for id, (token, _score) in enumerate(vocabulary)]
        text = "".join(f"{id} {token}\n" for id, token in entries)
        return int.from_bytes(text.encode(), "big") % (2**64 - 59)
