"""The checkout, its build tree (which KILN_BUILD_DIR may name), and what its files include."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("KILN_BUILD_DIR", ROOT / "build"))


def attempt(*command, **environment):
    return subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | environment)


def run(*command, **environment):
    result = attempt(*command, **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def sources(*folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    return sorted(path for path in paths if path.suffix in {".h", ".cpp", ".cuh", ".inc"})


def included_files(path, text):
    """Those of the project."""
    folders = [path.parent, ROOT, ROOT / "jit/include", ROOT / "api/include", ROOT / "kernel_src"]
    for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', text, re.MULTILINE):
        if found := next((folder / name for folder in folders if (folder / name).is_file()), None):
            yield found.resolve()
