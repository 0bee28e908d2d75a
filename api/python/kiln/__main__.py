"""The `kiln` command, which hands over to the native program."""

import os
import signal
import sys
from pathlib import Path

from . import _native
from ._libraries import library_folders


def main() -> None:
    folders = [os.environ.get("KILN_LIBRARY_PATH", ""), *map(str, library_folders())]
    os.environ["KILN_LIBRARY_PATH"] = os.pathsep.join(folders)
    # Python ignores this signal, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(Path(_native.__file__).with_name("bin") / "kiln", ["kiln", *sys.argv[1:]])


if __name__ == "__main__":
    main()
