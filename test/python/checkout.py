"""The project's own files, and the package's `kiln` command."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def run_kiln(*words, cwd=None):
    """Returns its standard output."""
    return subprocess.check_output([sys.executable, "-m", "kiln", *words], cwd=cwd)
