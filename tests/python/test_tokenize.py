"""lockstep-tokenize as a user runs it."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import shutil
import struct
import subprocess
import sys
import tempfile
import time
import unittest
import zipfile
from pathlib import Path

try:
    import tqdm  # noqa: F401
    from tokenizers import Tokenizer
except ModuleNotFoundError:
    sys.exit(77)

ROOT = Path(__file__).resolve().parents[2]
TEXT = (ROOT / "tests/fixtures/parity/text.txt").read_text() + "\n  déjà vu\n"
START, END = 0, 1
MODEL = ROOT / "tests/fixtures/parity/qwen2/start"
TOOL = [
    sys.executable,
    Path(os.environ["LOCKSTEP"]).with_name("lockstep-tokenize"),
    "--model",
    "model",
]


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
            "added_tokens": [
                {"id": id, "content": token, "special": True}
                | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
                for token, id in (("<s>", START), ("</s>", END))
            ],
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
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())

    def run_tool(self, *arguments, out="out"):
        command = [*TOOL, "--out", out, *arguments]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def ids_from(self, *arguments, out="out"):
        done = self.run_tool(*arguments, out=out)
        self.assertEqual(done.returncode, 0, done.stderr)
        ids = []
        for shard in sorted((self.folder / out).glob("*.bin")):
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

    def test_d4_records_in_each_form_that_needs_no_other_library(self):
        texts = ["each rank,\nsums", "déjà vu"]
        records = [{"n": 1, "text": text} for text in (texts[0], None, "", texts[1])]
        lines = "".join(json.dumps(record) + "\n" for record in records).encode()
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as packed:
            packed.writestr("in/a.jsonl", lines)
            packed.writestr("in/README.md", "no")
        forms = {
            "a.jsonl.00": lines,
            "a.jsonl.gz": gzip.compress(lines),
            "a.jsonl.xz": lzma.compress(lines),
            "a.jsonl.bz2": bz2.compress(lines),
            "a.zip": archive.getvalue(),
            "array.json": json.dumps(records, indent=1),
            "wrapped.json": json.dumps({"version": 1, "data": records}, indent=1),
            "a.csv": f'n,text\n1,"{texts[0]}"\n1,\n1,{texts[1]}',
            "b.CSV": f'\ufeffsep=;\r\nn; Text;\r\n1;"each rank,\r\nsums";\r\n;;\r\n1;{texts[1]}',
            "typed.csv": f'n, text\n1, "{texts[0]}"\n2, {texts[1]}\n\n',
            "a.tsv": f'text\tn\n"{texts[0]}"\t1\n{texts[1]}\t2\n',
        }
        for number, (name, content) in enumerate(forms.items()):
            self.write(name, content)
            self.assertEqual(self.ids_from(name, out=f"{number}"), self.expected(*texts), name)
        self.write("wide", lines.decode().encode("utf-16"))
        ids = self.ids_from("wide", "--encoding", "utf-16", "--format", "jsonl")
        self.assertEqual(ids, self.expected(*texts))
        self.assertIn(
            "a.jsonl.gz: JSON Lines, 4 record(s) (2 with",
            self.run_tool("a.jsonl.gz", out="x").stdout,
        )

    def test_d3_what_is_ambiguous_names_the_option(self):
        cases = [
            ("a.txt", "each", ["--field", "text"], "--format"),
            ("part-00", '{"text": "each"}', [], "--format jsonl"),
            ("a.csv", "text\neach, rank", [], "line 2, read with the delimiter ','"),
            ("a.csv", "body\neach", [], "--field"),
            ("a.tsv", 'text\n"each" rank', [], "--no-quoting"),
            ("a.jsonl", '{"text": "each"}', ["--delimiter", ";"], "--delimiter cannot apply"),
            (
                "a.jsonl.gz",
                gzip.compress(TEXT.encode())[:50],
                ["--format", "text"],
                "cannot read a.jsonl.gz",
            ),
        ]
        for name, content, options, cause in cases:
            self.write(name, content)
            done = self.run_tool(name, *options)
            self.assertEqual(done.returncode, 2, name)
            self.assertIn(cause, done.stderr)

    def test_d1_d5_files_at_any_depth_and_what_lies_beside_them(self):
        for name in ("t/a", "t/b/b", "t/b/c/c", "t/b/c/d/d"):
            self.write(f"{name}.jsonl", '{"text": "sums"}')
        for name in ("README.md", "dataset_info.json", "meta.pkl", "Thumbs.db", "desktop.ini"):
            self.write(f"t/{name}", "each")
        self.assertEqual(self.ids_from("t/**/*.jsonl"), self.expected("sums") * 4)
        printed = self.run_tool("t/**", out="all").stdout
        self.assertIn("from 4 file(s)", printed)
        self.assertEqual(printed.count("passed over t/"), 5)

    def test_d8_special_tokens_that_a_text_has_are_not_doubled(self):
        self.write("a.txt", "<s>each rank</s>\n")
        self.assertEqual(self.ids_from("a.txt"), self.expected("each rank"))

    def test_d12_a_long_record_gets_the_ids_and_mask_of_the_whole(self):
        self.write("a.jsonl", json.dumps({"ask": TEXT * 50, "text": TEXT * 50}))
        self.assertTrue(self.ids_from("a.jsonl") == self.expected(TEXT * 50))
        targets = len(self.expected(TEXT * 100)) - len(self.expected(TEXT * 50)) + 1
        printed = self.run_tool("a.jsonl", "--prompt-field", "ask", out="masked").stdout
        self.assertIn(f"with {targets:,} targets", printed)

    def test_d9_no_step_is_without_a_target(self):
        self.write("a.jsonl", (json.dumps({"ask": TEXT[:400], "text": " sums"}) + "\n") * 6)
        self.assertEqual(
            self.run_tool("a.jsonl", "--prompt-field", "ask", "--shard-tokens", "1k").returncode, 0
        )
        for packing in ("stream", "documents"):
            options = ["--packing", packing, "--global-batch", "1", "--val-fraction", "0"]
            self.assertEqual(self.train("out", "--out", packing, *options).returncode, 0)
            steps = (self.folder / packing / "metrics.jsonl").read_text().splitlines()
            self.assertTrue(all(json.loads(step)["target_tokens"] for step in steps))

    def test_d2_shards_of_another_tokenizer_are_refused(self):
        self.write("a.txt", TEXT)
        self.run_tool("a.txt", out="first")
        self.make_tokenizer(first_id=3)
        self.run_tool("a.txt", out="second")
        shutil.copytree(MODEL, self.folder / "model", dirs_exist_ok=True)
        for data, status in (["second"], 0), (["first"], 2), (["second", "--val-data", "first"], 2):
            done = self.train(*data, "--out", f"run{status}", "--model", "model")
            self.assertEqual(done.returncode, status, done.stderr)
            self.assertEqual("first/000000.bin" in done.stderr, status == 2)

    def test_d14_a_stopped_run_leaves_nothing(self):
        self.write("a.jsonl", '{"text": "each rank"}\n' * 10**5)
        tool = subprocess.Popen([*TOOL, "--out", "new/out", *["a.jsonl"] * 999], cwd=self.folder)
        while not list(self.folder.glob(".out*/*/*.bin")) and tool.poll() is None:
            time.sleep(0.01)
        tool.terminate()
        self.assertEqual(tool.wait(), 143)
        self.assertEqual({path.name for path in self.folder.iterdir()}, {"a.jsonl", "model"})

    def train(self, *arguments):
        command = [
            os.environ["LOCKSTEP"],
            "train",
            "--model",
            MODEL,
            "--steps",
            "12",
            "--seq-len",
            "16",
        ]
        return subprocess.run(
            [*command, "--data", *arguments], cwd=self.folder, capture_output=True, text=True
        )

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

        command = [os.environ["LOCKSTEP"], "eval", "--json", "--model", MODEL, "--seq-len", "1"]
        result = subprocess.check_output([*command, "--data", self.folder / "out"])
        self.assertEqual(json.loads(result)["tokens"], 9 * (length - prompt))

    def test_bad_input_is_named_and_leaves_nothing(self):
        cases = {
            gzip.compress(b"text"): "gzip",
            pickle.dumps(["text"]): "--encoding",
            b"PAR1\x15\x04": "--format",
            "text".encode("utf-16"): "UTF-16",
            b'{"text": "a"}\n{"text": "\xe9"}': "line 2 is not UTF-8",
            b'{"body": "a"}': "it has body",
            b'{"text": "\\ud800"}': "surrogate",
            b'{"text": 7}': "neither text nor",
            b'[{"text": "a"},\n': "line 2 is not one JSON object",
            b'{"text": "a"}\n{"text": "b\n{"text": "c"}': "line 2 is not one JSON object",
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
