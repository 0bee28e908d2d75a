"""Runs clang-tidy, in parallel, on each C++ file whose inputs have changed since it last passed.

Usage: tidy.py BUILD_TREE FILE...

Each file is checked alone, which also shows that it includes what it uses: a unity build cannot.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

CONFIG = Path(".clang-tidy")
# Templates that nothing instantiates are not parsed, which saves about a third of the time.
TIDY = ["clang-tidy", "--quiet", f"--config-file={CONFIG}", "--extra-arg=-fdelayed-template-parsing"]


def read_flags(tree: Path) -> dict[Path, list[str]]:
    """One command for each file, though several targets may build it."""
    flags = {}
    for entry in json.loads((tree / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        flags[Path(entry["file"]).resolve()] = words[1 : words.index("-o")]
    return flags


@cache
def includes(path: Path) -> list[str]:
    return re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.MULTILINE)


def inputs(source: Path, flags: list[str]) -> list[Path]:
    """The file and the project's headers that it may include, at any depth."""
    folders = [Path(flag[2:]) for flag in flags if flag.startswith("-I")]
    found = [source]
    for path in found:
        candidates = (folder / name for name in includes(path) for folder in [path.parent, *folders])
        found += sorted({header.resolve() for header in candidates if header.is_file()}.difference(found))
    return found


def main(tree: Path, sources: list[Path]) -> int:
    flags = read_flags(tree)
    if unbuilt := [str(source) for source in sources if source not in flags]:
        print(f"No target builds {', '.join(unbuilt)}", file=sys.stderr)
        return 1
    stamps = tree / "passed"
    stamps.mkdir(exist_ok=True)
    settings = subprocess.check_output([TIDY[0], "--version"]) + CONFIG.read_bytes()

    def check(source: Path) -> bool:
        command = [*TIDY, str(source), "--", *flags[source]]
        digest = hashlib.sha256(settings + repr(command).encode())
        for path in inputs(source, flags[source]):
            digest.update(path.read_bytes())
        stamp = stamps / digest.hexdigest()
        if stamp.exists():
            return True
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode == 0:
            stamp.touch()
        else:
            print(result.stdout or result.stderr, end="", flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return 0 if all(list(pool.map(check, sources))) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), [Path(name).resolve() for name in sys.argv[2:]]))
