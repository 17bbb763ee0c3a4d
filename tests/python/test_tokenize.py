"""lockstep-tokenize as a user runs it, with tokenizers that are trained on the spot."""

import gzip
import json
import os
import pickle
import struct
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

try:
    import tqdm  # noqa: F401
    from tokenizers import (
        Regex,
        Tokenizer,
        models,
        normalizers,
        pre_tokenizers,
        processors,
        trainers,
    )
except ImportError:
    sys.exit(77)

ROOT = Path(__file__).resolve().parents[2]
TEXT = (ROOT / "tests/fixtures/parity/text.txt").read_text() + "\n  déjà vu\n"
START, END = 0, 1


class Tokenize(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)
        self.write("model/tokenizer_config.json", '{"eos_token": {"content": "</s>"}}')
        self.make_tokenizer()

    def make_tokenizer(self, marks_the_start=False):
        tokenizer = Tokenizer(models.BPE())
        if marks_the_start:  # As Llama 2's does.
            tokenizer.normalizer = normalizers.Prepend("_")
            tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("\n| ?[^ \n]+"), "isolated")
        else:
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(
            vocab_size=90, special_tokens=["<s>", "</s>"], show_progress=False
        )
        tokenizer.train_from_iterator([TEXT], trainer)
        tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", START)]
        )
        self.tokenizer = Tokenizer.from_str(tokenizer.to_str())
        tokenizer.enable_truncation(8)
        tokenizer.save(str(self.folder / "model/tokenizer.json"))

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())

    def run_tool(self, *arguments, out="out"):
        tool = [
            sys.executable,
            ROOT / "python/lockstep_tokenize.py",
            "--model",
            "model",
            "--out",
            out,
        ]
        return subprocess.run([*tool, *arguments], cwd=self.folder, capture_output=True, text=True)

    def ids_from(self, *arguments, out="out"):
        done = self.run_tool(*arguments, out=out)
        self.assertEqual(done.returncode, 0, done.stderr)
        ids = []
        for shard in sorted((self.folder / out).iterdir()):
            magic, _, count = struct.unpack_from("<3i", data := shard.read_bytes())
            ids += struct.unpack(f"<{count}{'H' if magic == 20240520 else 'I'}", data[1024:])
        return ids

    def expected(self, *documents):
        return [id for text in documents for id in [*self.tokenizer.encode(text).ids, END]]

    def test_a_long_text_gets_the_ids_of_the_whole(self):
        self.write("my text.TXT", "\ufeff" + (TEXT * 50).replace("\n", "\r\n"))
        for marks_the_start in (False, True):
            self.make_tokenizer(marks_the_start)
            ids = self.ids_from("*.TXT", "--shard-tokens", "5000", out=f"out{marks_the_start}")
            self.assertTrue(ids == self.expected(TEXT * 50))

    def test_json_lines_as_people_save_them(self):
        self.write("é/a.JSONL", '\ufeff{"text": "each rank", "n": 1}\r\n\r\n{"text": "sums"}')
        self.write("é/b.jsonl", "")
        self.write("é/.hidden", "no")
        self.assertEqual(self.ids_from("é"), self.expected("each rank", "sums"))

    def test_a_large_vocabulary_gets_wide_tokens(self):
        words = {"<s>": START, "</s>": END, "a": 70000}
        self.write(
            "model/tokenizer.json",
            json.dumps({"model": {"type": "WordLevel", "vocab": words, "unk_token": "a"}}),
        )
        self.write("a.txt", "a")
        self.assertEqual(self.ids_from("a.txt"), [70000, END])

    def test_prompts_are_left_out_of_the_loss(self):
        self.write("a.jsonl", '{"ask": "each rank", "text": " sums its shard"}\n' * 9)
        self.assertEqual(self.run_tool("a.jsonl", "--prompt-field", "ask").returncode, 0)
        prompt = len(self.tokenizer.encode("each rank").ids)
        length = len(self.expected("each rank sums its shard"))
        data = (self.folder / "out/000000.bin").read_bytes()
        mask = int.from_bytes(data[1024 + 4 * 9 * length :], "little")
        kept = [bool(mask >> index & 1) for index in range(9 * length)]
        self.assertEqual(kept, [prompt <= target < length for target in range(1, length + 1)] * 9)

        model = ROOT / "tests/fixtures/parity/qwen2/start"
        command = [os.environ["LOCKSTEP"], "eval", "--json", "--model", model, "--seq-len", "1"]
        result = subprocess.check_output([*command, "--data", self.folder / "out"])
        self.assertEqual(json.loads(result)["tokens"], 9 * (length - prompt))

    def test_bad_input_is_named_and_leaves_nothing(self):
        cases = {
            gzip.compress(b"text"): "gzip",
            pickle.dumps(["text"]): "pickle",
            b"PAR1\x15\x04": "Parquet",
            "text".encode("utf-16"): "UTF-16",
            b'{"text": "a"}\n{"text": "\xe9"}': "line 2 is not UTF-8",
            b'{"body": "a"}': "it has body",
            b'{"text": "\\ud800"}': "surrogate",
            b"[\n": "line 1 is not one JSON object",
            b"\n": "no text",
        }
        for content, cause in cases.items():
            self.write("a.jsonl", content)
            done = self.run_tool("a.jsonl")
            self.assertEqual(done.returncode, 2)
            self.assertIn("a.jsonl", done.stderr)
            self.assertIn(cause, done.stderr)
            self.assertEqual({path.name for path in self.folder.iterdir()}, {"a.jsonl", "model"})
        self.assertIn("exists", self.run_tool("a.jsonl", out="model").stderr)


if __name__ == "__main__":
    unittest.main()
