"""The trained Granite MoE as GGUF files, made by llama.cpp's own converter and quantiser."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def _run(*command: object) -> None:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"{command[0]} failed:\n{result.stderr[-3000:]}")


@dataclass(frozen=True)
class Granite:
    """`source` and `programs` are llama.cpp's. Each file is made once, and kept in `folder`."""

    source: Path
    programs: Path
    folder: Path

    def file(self, mix: str) -> Path:
        """`mix` is "BF16", or a name that llama-quantize takes."""
        path = self.folder / f"granite-{mix}.gguf"
        if path.exists():
            return path
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if mix == "BF16":
            converter = self.source / "convert_hf_to_gguf.py"
            checkpoint = snapshot_download(MODEL)
            _run(sys.executable, converter, checkpoint, "--outtype", "bf16", "--outfile", partial)
        else:
            options = ("--imatrix", self._importance()) if mix.startswith("IQ") else ()
            _run(self.programs / "llama-quantize", *options, self.file("BF16"), partial, mix)
        return partial.rename(path)

    def _importance(self) -> Path:
        path = self.folder / "importance.gguf"
        if not path.exists():
            _run(
                self.programs / "llama-imatrix",
                *("-m", self.file("Q8_0"), "-f", self.source / "docs/build.md", "-o", path),
                *("--chunks", 4, "--no-ppl"),
            )
        return path
