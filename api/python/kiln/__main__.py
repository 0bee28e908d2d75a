"""The `kiln` command, which hands over to the native program."""

import os
import signal
import sys
from pathlib import Path

from . import _native
from ._libraries import find_libraries


def main() -> None:
    for variable, file in find_libraries().items():
        os.environ[variable] = os.environ.get(variable) or str(file)
    # Python ignores this signal, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(Path(_native.__file__).with_name("bin") / "kiln", ["kiln", *sys.argv[1:]])


if __name__ == "__main__":
    main()
