"""Runs clang-tidy in parallel on the C++ files whose inputs have changed since they last passed.

Usage: tidy.py BUILD_TREE FILE...

Nearly all of clang-tidy's time goes to the standard headers, so each batch of cmake/batches.cmake is first
checked as one. A batch that fails is halved, and only what a file gives alone is ever reported.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

CONFIG = Path(".clang-tidy")
# Templates that nothing instantiates are not parsed, which saves about a third of the time.
TIDY = ["clang-tidy", "--quiet", f"--config-file={CONFIG}", "--extra-arg=-fdelayed-template-parsing"]


@dataclass(frozen=True)
class Unit:
    """What the build compiles: a batch, or one file."""

    path: Path
    sources: list[Path]
    compiler: str
    flags: list[str]


def read_units(tree: Path) -> list[Unit]:
    units = []
    for entry in json.loads((tree / "compile_commands.json").read_text()):
        path = Path(entry["file"]).resolve()
        is_batch = path.is_relative_to(tree / "batches")
        names = re.findall(r'#include "(.*\.cpp)"', path.read_text()) if is_batch else [path]
        words = shlex.split(entry["command"])
        units.append(
            Unit(path, [Path(name).resolve() for name in names], words[0], words[1 : words.index("-o")])
        )
    return units


def digest_inputs(unit: Unit, settings: bytes) -> str:
    # If a header is missing this lists nothing, and clang-tidy will say so.
    command = [unit.compiler, *unit.flags, "-MM", str(unit.path)]
    rule = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    digest = hashlib.sha256(settings + repr(command).encode())
    for name in shlex.split(rule.replace("\\\n", " "))[1:]:
        digest.update(Path(name).read_bytes())
    return digest.hexdigest()


def check(sources: list[Path], flags: list[str]) -> bool:
    if len(sources) == 1:
        result = subprocess.run(
            [*TIDY, sources[0], "--", *flags], capture_output=True, text=True, check=False
        )
        if result.returncode != 0:
            print(result.stdout or result.stderr, end="", flush=True)
        return result.returncode == 0
    # Pasted and not included, since some checks look only at the main file.
    text = b"\n".join(source.read_bytes() for source in sources)
    with tempfile.NamedTemporaryFile(suffix=".cpp") as joined:
        joined.write(b"".join(re.findall(rb"^#include .*\n", text, re.MULTILINE)) + text)
        joined.flush()
        if (
            subprocess.run([*TIDY, joined.name, "--", *flags], capture_output=True, check=False).returncode
            == 0
        ):
            return True
    half = len(sources) // 2
    return all([check(sources[:half], flags), check(sources[half:], flags)])


def main(tree: Path, paths: set[Path]) -> int:
    units = [unit for unit in read_units(tree) if paths.intersection(unit.sources)]
    if unbuilt := paths.difference(*(unit.sources for unit in units)):
        print(f"No target builds {', '.join(sorted(map(str, unbuilt)))}", file=sys.stderr)
        return 1
    stamps = tree / "passed"
    stamps.mkdir(exist_ok=True)
    settings = subprocess.check_output([TIDY[0], "--version"]) + CONFIG.read_bytes() + repr(TIDY).encode()

    def check_if_changed(unit: Unit) -> bool:
        stamp = stamps / digest_inputs(unit, settings)
        if not stamp.exists() and not check(unit.sources, unit.flags):
            return False
        stamp.touch()
        return True

    units.sort(key=lambda unit: len(unit.sources), reverse=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return 0 if all(list(pool.map(check_if_changed, units))) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), {Path(name).resolve() for name in sys.argv[2:]}))
