"""The repository's files, for the tools that check them."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# How far back from the last commit a change counts as recent.
RECENT_SECONDS = 12 * 3600


def git(*arguments: str) -> list[str]:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).split()


def tracked(*patterns: str) -> list[Path]:
    """With those that are new, and not ignored. Released programs must stay as they are."""
    names = git(
        "ls-files", "--cached", "--others", "--exclude-standard", *patterns, ":!tests/released"
    )
    return [ROOT / name for name in names if (ROOT / name).exists()]


def recently_changed() -> set[Path]:
    """In the working tree, or in a recent commit."""
    since = int(git("log", "-1", "--format=%ct")[0]) - RECENT_SECONDS
    names = git("log", f"--max-age={since}", "--name-only", "--format=")
    names += git("diff", "--name-only", "HEAD") + git("ls-files", "--others", "--exclude-standard")
    return {ROOT / name for name in names}
