"""The `kiln` command, which hands over to the native program."""

import os
import signal
import sys
from pathlib import Path

from . import _native
from ._nvrtc import find_nvrtc


def main() -> None:
    if not os.environ.get("KILN_NVRTC") and (nvrtc := find_nvrtc()):
        os.environ["KILN_NVRTC"] = str(nvrtc)
    # Python ignores this signal, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(Path(_native.__file__).with_name("bin") / "kiln", ["kiln", *sys.argv[1:]])


if __name__ == "__main__":
    main()
