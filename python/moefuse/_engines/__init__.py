"""Plug-ins for inference engines. An engine imports this in every process, so it stays light."""

import os

SWITCH = "MOEFUSE_ENABLE"
_MEANINGS = {"": False, "0": False, "false": False, "1": True, "true": True}


class Declined(Exception):
    """A layer stays on the engine's own code. The message says why, in a few words."""


def enabled() -> bool:
    value = os.environ.get(SWITCH, "")
    if value.lower() not in _MEANINGS:
        raise ValueError(f"{SWITCH}: expected 1 or 0, got {value!r}")
    return _MEANINGS[value.lower()]
