"""`lockstep report` as headless Chromium lays it out."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

BROWSER = shutil.which("chromium") or sys.exit(77)
HOSTILE = "<img src=x onerror=alert(1)> \"é\" & 'more'"
# The page forbids scripts, so this one looks at it from a frame around it.
INSPECTOR = """<meta charset=utf-8><iframe style="width:1200px;height:900px" srcdoc="PAGE" onload="
const page = this.contentDocument;
const all = (what, within = page) => [...within.querySelectorAll(what)];
const box = (element) => { const b = element.getBBox(); return [b.x, b.y, b.width, b.height]; };
document.body.textContent = JSON.stringify({
  tags: [...new Set(all('*').map(element => element.localName))],
  overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  rows: all('tr').map(row => all('td', row).map(cell => cell.textContent)),
  bars: all('.bar span').map(part => part.getBoundingClientRect().width),
  charts: all('svg').map(chart => all('.series', chart).map(
    line => ({name: line.textContent, box: box(line), cross: line.matches('.cross')})))});
"></iframe>"""


def write_run(folder, steps, skipped):
    folder.mkdir()
    with (folder / "metrics.jsonl").open("w") as log:
        for step in range(1, steps + 1):
            record = {
                "step": step,
                "loss": 9 if step == 777 else 3 - step / steps,
                "grad_norm": None if step in skipped else 2,
            }
            record |= {
                "loss_scale": 1024,
                "skipped": step in skipped,
                "clip_factor": 0.5,
                "tokens_per_s": 10,
            }
            print(json.dumps(record | {"phase_ms": {"forward": 1, "backward": 2}}), file=log)


class Report(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            write_run(folder / HOSTILE, 20_000, {10_000})
            write_run(folder / "short", 1, set())
            row = {
                "mode": "weak",
                "reduce": HOSTILE,
                "zero": 1,
                "global_batch": 1,
                "run": "",
                "model": "",
                "error": "",
            }
            row |= {
                "step_ms": 1,
                "peak_rss_bytes": 1,
                "state_bytes_per_rank": 1,
                "state_hash": "",
                "idle_ranks": 0,
            }
            rows = [
                row | {"ranks": ranks, "tokens_per_s": rate, "oversubscribed": ranks > 4}
                for ranks, rate in ((1, 100), (4, 300), (8, 1))
            ]
            (folder / "sweep").mkdir()
            (folder / "sweep/scale.json").write_text(json.dumps({"rows": rows}))
            subprocess.run(
                [os.environ["LOCKSTEP"], "report", HOSTILE, "short", "sweep"],
                cwd=folder,
                check=True,
            )
            cls.page = (folder / "report.html").read_text()
            (folder / "frame.html").write_text(INSPECTOR.replace("PAGE", html.escape(cls.page)))
            offline = [
                "--disable-background-networking",
                "--host-resolver-rules=MAP * ~NOTFOUND",
                "--no-proxy-server",
            ]
            options = [
                "--headless",
                "--no-sandbox",
                "--disable-gpu",
                f"--user-data-dir={folder}/profile",
                *offline,
            ]
            dom = subprocess.run(
                [BROWSER, *options, "--dump-dom", folder / "frame.html"],
                capture_output=True,
                text=True,
                timeout=120,
            ).stdout
        cls.seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))

    def test_names_stay_text_and_nothing_is_loaded(self):
        self.assertEqual(self.seen["rows"][1][0], HOSTILE)
        self.assertEqual(self.seen["charts"][0][0]["name"], HOSTILE)
        self.assertFalse({"img", "script", "link", "iframe"} & set(self.seen["tags"]))
        self.assertFalse(self.seen["overflows"])

    def test_every_series_lies_in_its_frame(self):
        self.assertEqual(len(self.seen["charts"]), 7)
        for chart in self.seen["charts"]:
            self.assertGreaterEqual(len(chart), 2)
            for x, y, width, height in (line["box"] for line in chart):
                self.assertTrue(60 <= x <= x + width <= 544 and 8 <= y <= y + height <= 254)

    def test_a_long_run_is_thinned_and_keeps_its_spike(self):
        self.assertLess(len(self.page), 100_000)
        self.assertGreater(self.seen["charts"][0][0]["box"][3], 200)

    def test_a_skipped_step_is_marked_where_it_was(self):
        [cross] = [line["box"] for line in self.seen["charts"][3] if line["cross"]]
        self.assertAlmostEqual(cross[0] + cross[2] / 2, (64 + 540) / 2, delta=1)

    def test_twenty_runs_stay_distinct_and_a_diverged_one_flattens_none(self):
        with tempfile.TemporaryDirectory() as scratch:
            for run in range(20):
                losses = [4 - step / 10 if run else 4 * 10**step for step in range(20)]
                lines = [json.dumps({"step": i + 1, "loss": loss}) for i, loss in enumerate(losses)]
                (log := Path(scratch, f"{run:02}", "metrics.jsonl")).parent.mkdir()
                log.write_text("\n".join(lines))
            subprocess.run([os.environ["LOCKSTEP"], "report", "."], cwd=scratch, check=True)
            page = Path(scratch, "report.html").read_text()
        self.assertEqual(page.count("<svg"), 1)
        lines = re.findall(r'class="series" d="([^"]*)" stroke="([^"]*)"', page)
        self.assertEqual(len({colour for _, colour in lines}), 20)
        heights = [float(y) for y in re.findall(r" ([\d.]+)", lines[1][0])]
        self.assertGreater(max(heights) - min(heights), 200)

    def test_phases_and_scaling(self):
        self.assertAlmostEqual(self.seen["bars"][2] / self.seen["bars"][1], 2, delta=0.02)
        verdicts = [row[5] for row in self.seen["rows"][-3:]]
        self.assertEqual(verdicts, ["100%", "75%", "oversubscribed: no measure of speed"])
        measured, _, ideal = (line["box"] for line in self.seen["charts"][5])
        self.assertLess(ideal[1], measured[1])


if __name__ == "__main__":
    unittest.main()
