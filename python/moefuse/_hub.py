"""Fetches the files of one layer from the Hugging Face Hub."""

import glob
import json
import os
import re
from pathlib import Path

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_LISTINGS = ["config.json", "hf_quant_config.json", "model.safetensors.index.json"]
# The loader refuses an adapter on the block, but only one that it can see.
_ADAPTER = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"]


def is_hub_name(model: str) -> bool:
    """True for a string like "owner/name" that names nothing on disk."""
    return bool(_HUB_NAME.fullmatch(model)) and not os.path.lexists(model)


def folder_for(model: str | os.PathLike[str], layer: int | None) -> str | os.PathLike[str]:
    """`model` itself, unless it is a string that names a model on the Hub."""
    if not isinstance(model, str) or not is_hub_name(model):
        return model
    # Late, since the command imports this module at every start.
    from huggingface_hub import snapshot_download

    from moefuse._native import native

    try:
        folder: str = snapshot_download(model, allow_patterns=_LISTINGS + _ADAPTER)
    except OSError as error:
        raise OSError(
            f"{model}: expected a checkpoint folder or a model on the Hugging Face Hub, got no such"
            f" folder, and from the hub: {error}"
        ) from error
    shards = json.loads(native.files_for_layer(os.fsencode(folder), layer))
    # Asked for a commit, the client would need the network even for what Transformers has cached.
    missing = [glob.escape(name) for name in shards if not Path(folder, name).exists()]
    if missing:
        # A snapshot is named after its commit, which the shards must come from too.
        snapshot_download(model, revision=os.path.basename(folder), allow_patterns=missing)
    return folder
