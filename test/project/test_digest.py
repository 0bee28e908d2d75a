"""The build digest, which is part of every plan key, follows the files that decide a plan."""

import re
import shutil
import subprocess

import pytest
from project import BUILD, ROOT, included_files, sources

INPUT_LIST = BUILD / "digest_inputs.txt"


@pytest.fixture(scope="module")
def inputs():
    return INPUT_LIST.read_text().splitlines()


def digest_in(folder):
    return re.search(r'build_digest\(\) { return "([0-9a-f]{32})"', (folder / "embedded.cpp").read_text())[1]


def test_it_covers_every_layer_that_the_rules_and_engines_reach(inputs):
    reached = sources("heuristics", "jit/engines", "kernel_src")
    for path in reached:
        for header in included_files(path, path.read_text()):
            # What a header declares may be defined anywhere in its folder.
            if header not in reached:
                reached += {header, *sources(header.parent)}.difference(reached)
    names = {str(path.relative_to(ROOT)) for path in reached}
    assert {"compile", "graph", "launch", "target"} <= {name.split("/")[1] for name in names}
    assert names.difference(inputs) == set()


def test_one_byte_changes_it_and_the_checkouts_path_does_not(inputs, tmp_path):
    for name in inputs:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)

    def digest_of_copy():
        options = [f"-DROOT={tmp_path}", f"-DDIGEST_INPUTS={INPUT_LIST}"]
        subprocess.run(["cmake", *options, "-P", ROOT / "cmake/embed.cmake"], cwd=tmp_path, check=True)
        return digest_in(tmp_path)

    digests = [digest_of_copy()]
    assert digests == [digest_in(BUILD / "kernel_src")]
    for name in {name.rpartition("/")[0]: name for name in inputs}.values():
        with (tmp_path / name).open("a") as file:
            file.write(" ")
        digests.append(digest_of_copy())
    assert len(set(digests)) == len(digests)
