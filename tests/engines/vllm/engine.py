"""Starts generate.py."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path


def run(model, folder, prompts, steps=(["generate"],), environment=None, **engine):
    """Returns the steps' results, and moefuse's log lines."""
    folder.mkdir(parents=True, exist_ok=True)
    request, result, log = folder / "request.json", folder / "result.json", folder / "log.txt"
    request.write_text(json.dumps({"engine": engine, "prompts": prompts, "steps": steps}))
    command = [sys.executable, Path(__file__).with_name("generate.py"), model, request, result]
    variables = {**os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "0", **(environment or {})}
    with log.open("w") as output:
        status = subprocess.run(command, env=variables, stdout=output, stderr=output).returncode
    assert status == 0, log.read_text()[-6000:]
    return json.loads(result.read_text()), re.findall("moefuse runs .*", log.read_text())
