"""The build digest, which is part of every plan key, follows the files that decide a plan."""

import re
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "cmake" / "embed.cmake"


def digest_of(folder, text):
    folder.mkdir()
    (folder / "a.cuh").write_text("// the same\n")
    (folder / "b.cuh").write_text(text)
    deciders = f"-DDECIDERS={folder / 'a.cuh'};{folder / 'b.cuh'}"
    subprocess.run(["cmake", deciders, "-P", SCRIPT], cwd=folder, check=True)
    return re.search(r'return "([0-9a-f]{32})"', (folder / "embedded.cpp").read_text())[1]


def test_one_byte_changes_it_and_a_path_does_not(tmp_path):
    digest = digest_of(tmp_path / "first", "int x = 1;")
    assert digest_of(tmp_path / "moved", "int x = 1;") == digest
    assert digest_of(tmp_path / "edited", "int x = 2;") != digest
