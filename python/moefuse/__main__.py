"""Starts the `moefuse` command, in the environment that importing the package has prepared."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores these signals, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "lib" / "moefuse", ["moefuse", *sys.argv[1:]])


if __name__ == "__main__":
    main()
