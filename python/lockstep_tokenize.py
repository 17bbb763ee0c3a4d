#!/usr/bin/env python3
"""Installed as lockstep-tokenize."""

import sys
from pathlib import Path

# In a build or an installed tree. A wheel and the source have the package on the path already.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "share/lockstep/python"))

try:
    from _lockstep_text.command import main
except ImportError as missing:
    sys.exit(f"lockstep-tokenize: error: {missing}; run `pip install tokenizers tqdm`")

if __name__ == "__main__":
    sys.exit(main())
