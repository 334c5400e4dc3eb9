"""Fetches the files of one layer from the Hugging Face Hub."""

import glob
import json
import os
import re

from moefuse._native import native

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_LISTINGS = ["config.json", "hf_quant_config.json", "model.safetensors.index.json"]


def folder_for(model: str | os.PathLike[str], layer: int | None) -> str | os.PathLike[str]:
    """`model` itself, unless it is a string like "owner/name" that names nothing on disk."""
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(model) or os.path.lexists(model):
        return model
    from huggingface_hub import snapshot_download

    try:
        folder: str = snapshot_download(model, allow_patterns=_LISTINGS)
    except OSError as error:
        raise OSError(
            f"{model}: expected a checkpoint folder or a model on the Hugging Face Hub, got no such"
            f" folder, and from the hub: {error}"
        ) from error
    shards = json.loads(native.files_for_layer(os.fsencode(folder), layer))
    # A snapshot is named after its commit, which the shards must come from too.
    commit = os.path.basename(folder)
    snapshot_download(model, revision=commit, allow_patterns=[glob.escape(name) for name in shards])
    return folder
