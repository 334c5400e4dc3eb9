"""Starts the `moefuse` command, in the environment that importing the package has prepared."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from moefuse._hub import folder_for, is_hub_name

_COMMAND = Path(__file__).parent / "lib" / "moefuse"


def main() -> None:
    arguments = sys.argv[1:]
    if any(map(is_hub_name, arguments)):
        arguments = [*_download(arguments), *arguments]
    # Python ignores these signals, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(_COMMAND, ["moefuse", *arguments])


def _download(arguments: list[str]) -> list[str]:
    """If MODEL is on the Hub, fetches its layer and returns the option that says where that is."""
    # Only the command knows its grammar. What it cannot parse, it will say when it runs.
    answer = subprocess.run([_COMMAND, "--print-model", *arguments], capture_output=True).stdout
    model, _, layer = os.fsdecode(answer).partition("\0")
    if not is_hub_name(model):
        return []

    # tvm-ffi would spend seconds on importing it.
    sys.modules["torch"] = None  # type: ignore[assignment]
    # Python's own handler would wait for the downloads, which can be resumed anyway.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        return ["--downloaded-to", os.fspath(folder_for(model, int(layer) if layer else None))]
    # The hub's client passes on those of its HTTP library, which has changed between releases.
    except Exception as error:
        sys.exit("moefuse: " + "".join(c if c.isprintable() else " " for c in str(error)))


if __name__ == "__main__":
    main()
