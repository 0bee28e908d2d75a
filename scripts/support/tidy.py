"""Runs clang-tidy, in parallel, on the C++ files whose inputs have changed since they last passed.

Usage: tidy.py BUILD_TREE FILE...

Most of a check goes on parsing headers, so files that a unity build compiles as one are checked as one.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

CONFIG = Path(".clang-tidy")
# Templates that nothing instantiates are not parsed, which saves about a third of the time.
TIDY = ["clang-tidy", "--quiet", f"--config-file={CONFIG}", "--extra-arg=-fdelayed-template-parsing"]


class Unit(NamedTuple):
    """What files must share to be checked together."""

    folder_of_objects: Path
    flags: tuple[str, ...]


def read_units(tree: Path) -> dict[Path, Unit]:
    """One unit for each file, though several targets may build it."""
    units = {}
    for entry in json.loads((tree / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        output = words.index("-o")
        units[Path(entry["file"]).resolve()] = Unit(Path(words[output + 1]).parent, tuple(words[1:output]))
    return units


@cache
def includes(path: Path) -> list[str]:
    return re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.MULTILINE)


def inputs(sources: list[Path], flags: tuple[str, ...]) -> list[Path]:
    """The files and the project's headers that they may include, at any depth."""
    folders = [Path(flag[2:]) for flag in flags if flag.startswith("-I")]
    found = list(sources)
    for path in found:
        candidates = (folder / name for name in includes(path) for folder in [path.parent, *folders])
        found += sorted({header.resolve() for header in candidates if header.is_file()}.difference(found))
    return found


def main(tree: Path, sources: list[Path]) -> int:
    units = read_units(tree)
    if unbuilt := [str(source) for source in sources if source not in units]:
        print(f"No target builds {', '.join(unbuilt)}", file=sys.stderr)
        return 1
    members = defaultdict(list)
    for source in sources:
        members[units[source]].append(source)
    stamps = tree / "passed"
    stamps.mkdir(exist_ok=True)
    settings = subprocess.check_output([TIDY[0], "--version"]) + CONFIG.read_bytes()

    def check(unit: Unit) -> bool:
        *others, last = members[unit]
        command = [*TIDY, str(last), "--", *unit.flags, *(f"--include={other}" for other in others)]
        digest = hashlib.sha256(settings + repr(command).encode())
        for path in inputs(members[unit], unit.flags):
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
        return 0 if all(list(pool.map(check, members))) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), [Path(name).resolve() for name in sys.argv[2:]]))
