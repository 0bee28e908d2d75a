"""Runs clang-tidy in parallel on the C++ files whose inputs have changed since they last passed.

Usage: tidy.py BUILD_TREE FILE...

Nearly all of clang-tidy's time goes to the standard headers, so files with the same flags are first checked
as one. A batch that fails, for a finding or for a clash of private names, is halved, and only what a file
gives alone is ever reported.
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

CONFIG = Path(".clang-tidy")
# Templates that nothing instantiates are not parsed, which saves about a third of the time.
TIDY = ["clang-tidy", "--quiet", f"--config-file={CONFIG}", "--extra-arg=-fdelayed-template-parsing"]
BATCH_SIZE = 8


@dataclass(frozen=True)
class Source:
    path: Path
    flags: tuple[str, ...]
    stamp: Path  # exists if the file has passed with these very inputs


def read_commands(tree: Path) -> dict[Path, list[str]]:
    """Each file's compiler and flags, without its own name and its object's."""
    commands = {}
    for entry in json.loads((tree / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        commands[Path(entry["file"]).resolve()] = words[: words.index("-o")]
    return commands


def describe(path: Path, command: list[str], stamps: Path, settings: bytes) -> Source:
    # If a header is missing this lists nothing, and clang-tidy will say so.
    rule = subprocess.run([*command, "-MM", path], capture_output=True, text=True, check=False).stdout
    digest = hashlib.sha256(settings + repr((path, command)).encode())
    for name in shlex.split(rule.replace("\\\n", " "))[1:]:
        digest.update(Path(name).read_bytes())
    return Source(path, tuple(command[1:]), stamps / digest.hexdigest())


def run_tidy(path: Path | str, flags: tuple[str, ...]) -> subprocess.CompletedProcess[str]:
    return subprocess.run([*TIDY, path, "--", *flags], capture_output=True, text=True, check=False)


def check(batch: list[Source]) -> bool:
    if len(batch) == 1:
        result = run_tidy(batch[0].path, batch[0].flags)
    else:
        # Pasted and not included, since some checks look only at the main file.
        with tempfile.NamedTemporaryFile(suffix=".cpp") as joined:
            joined.write(b"\n".join(source.path.read_bytes() for source in batch))
            joined.flush()
            result = run_tidy(joined.name, batch[0].flags)
    if result.returncode == 0:
        for source in batch:
            source.stamp.touch()
        return True
    if len(batch) == 1:
        print(result.stdout or result.stderr, end="", flush=True)
        return False
    return all([check(batch[: len(batch) // 2]), check(batch[len(batch) // 2 :])])


def main(tree: Path, paths: list[Path]) -> int:
    commands = read_commands(tree)
    if unbuilt := [str(path) for path in paths if path not in commands]:
        print(f"No target builds {', '.join(unbuilt)}", file=sys.stderr)
        return 1
    stamps = tree / "passed"
    stamps.mkdir(exist_ok=True)
    settings = subprocess.check_output([TIDY[0], "--version"]) + CONFIG.read_bytes() + repr(TIDY).encode()

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        groups = defaultdict(list)
        for source in pool.map(lambda path: describe(path, commands[path], stamps, settings), paths):
            if not source.stamp.exists():
                groups[source.path.parent, source.flags].append(source)
        batches = [
            group[first : first + BATCH_SIZE]
            for group in groups.values()
            for first in range(0, len(group), BATCH_SIZE)
        ]
        return 0 if all(list(pool.map(check, sorted(batches, key=len, reverse=True)))) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), [Path(name).resolve() for name in sys.argv[2:]]))
