"""lockstep-tokenize as a user runs it."""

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
    from tokenizers import Tokenizer
except ModuleNotFoundError:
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

    def make_tokenizer(self, marks_the_start=False, first_id=2):
        """A byte-level one like GPT-2's, or one that marks the start of a text like Llama 2's."""
        space, newline = ("▁", "\n") if marks_the_start else ("Ġ", "Ċ")
        merges = [[space, "s"], ["e", "a"], ["ea", "c"], ["a", "n"], [space, "r"]]
        # A byte-level vocabulary must spell each byte in one way only.
        spelled = TEXT if marks_the_start else TEXT.encode().decode("latin-1").replace("\xa0", "ł")
        letters = set(spelled.replace(" ", space).replace("\n", newline))
        words = sorted(letters) + ["".join(pair) for pair in merges]
        vocabulary = {"<s>": START, "</s>": END} | {w: i for i, w in enumerate(words, first_id)}
        text = [{"Sequence": {"id": "A", "type_id": 0}}]
        settings = {
            "version": "1.0",
            "added_tokens": [],
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, *text],
                "pair": [*text, {"Sequence": {"id": "B", "type_id": 1}}],
                "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
            },
        }
        if marks_the_start:
            spaces = {"type": "Replace", "pattern": {"String": " "}, "content": space}
            steps = [{"type": "Prepend", "prepend": space}, spaces]
            settings["normalizer"] = {"type": "Sequence", "normalizers": steps}
        else:
            settings["pre_tokenizer"] = {
                "type": "ByteLevel",
                "add_prefix_space": False,
                "trim_offsets": True,
            }
        loaded = Tokenizer.from_str(json.dumps(settings))
        self.tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        settings["truncation"] = {
            "max_length": 8,
            "strategy": "LongestFirst",
            "stride": 0,
            "direction": "Right",
        }
        self.write("model/tokenizer.json", json.dumps(settings))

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
        self.make_tokenizer(first_id=70000)
        self.write("a.txt", "each rank")
        self.assertEqual(self.ids_from("a.txt"), self.expected("each rank"))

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
