"""A released script, on what that release stored, beside what that release printed."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

if importlib.util.find_spec("tokenizers") is None:
    sys.exit(77)

RELEASE = Path(__file__).resolve().parents[1] / "released" / "0.1.0"
# The other fields depend on the machine or the version, and need only keep their types.
RESULTS = {"loss", "val_loss", "grad_norm", "clip_factor", "lr", "loss_scale", "skipped", "step"}
RESULTS |= {"steps", "tokens", "parameters", "ranks", "stopped_by", "settings", "micro_batch"}


def parsed(path):
    text = path.read_text()
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in text.splitlines()]
    return json.loads(text) if path.suffix == ".json" else {"tokens": text}


class Released(unittest.TestCase):
    def require_kept(self, old, new, place, is_result=False):
        if isinstance(old, dict):
            for name, value in old.items():
                self.assertIn(name, new, place)
                self.require_kept(value, new[name], f"{place}/{name}", is_result or name in RESULTS)
        elif isinstance(old, list):
            self.assertGreaterEqual(len(new), len(old), place)
            for pair in zip(old, new, strict=False):
                self.require_kept(*pair, place, is_result)
        elif is_result and isinstance(old, float):
            self.assertAlmostEqual(old, new, delta=1e-5 * abs(old), msg=place)
        elif is_result:
            self.assertEqual(old, new, place)
        elif old is not None:
            self.assertIs(type(old), type(new), place)

    def test_its_commands_give_its_results_and_fields(self):
        programs = [Path(os.environ["LOCKSTEP"]).parent, Path(sys.executable).parent]
        path = os.pathsep.join([*map(str, programs), os.environ["PATH"]])
        with tempfile.TemporaryDirectory() as scratch:
            folder = shutil.copytree(RELEASE / "stored", Path(scratch, "stored"))
            subprocess.run(
                RELEASE / "commands.sh", cwd=folder, env=os.environ | {"PATH": path}, check=True
            )
            for old in (RELEASE / "outputs").iterdir():
                with self.subTest(old.name):
                    self.require_kept(parsed(old), parsed(folder / "outputs" / old.name), old.name)


if __name__ == "__main__":
    unittest.main()
