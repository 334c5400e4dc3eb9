"""Plug-ins for inference engines. An engine imports this in every process, so it stays light."""

import os

SWITCH = "MOEFUSE_ENABLE"
ACTIVATIONS = "MOEFUSE_ACTIVATIONS"
_MEANINGS = {"": False, "0": False, "false": False, "1": True, "true": True}


class Declined(Exception):
    """A layer stays on the engine's own code. The message says why, in a few words."""


def enabled() -> bool:
    value = os.environ.get(SWITCH, "")
    if value.lower() not in _MEANINGS:
        raise ValueError(f"{SWITCH}: expected 1 or 0, got {value!r}")
    if _MEANINGS[value.lower()]:
        activations()  # A wrong value is refused before the model loads.
    return _MEANINGS[value.lower()]


def activations() -> str | None:
    """Those that the operator has chosen for MXFP4 weights."""
    value = os.environ.get(ACTIVATIONS, "")
    if value not in ("", "fp8"):
        raise ValueError(f"{ACTIVATIONS}: expected fp8 or nothing, got {value!r}")
    return value or None
