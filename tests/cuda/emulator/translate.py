"""Builds a CUDA program for the host: translate.py SOURCE LIBRARY CACHE COMPILER INCLUDE...

Inline PTX becomes calls of the emulator, and each kernel gets an entry point that takes its
argument by address. LIBRARY is made as a link into CACHE, which lies beside the emulator.
"""

import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

STRINGS = r'(?:"(?:[^"\\]|\\.)*"\s*)+'
ASM = re.compile(rf"\basm(?: volatile)?\s*\(\s*({STRINGS})([^;]*)\)\s*;")
CONSTRAINT = re.compile(r'"([=+]?)([rlhfn])"\s*\(')
TYPES = {"r": "unsigned", "n": "long long", "h": "unsigned short", "f": "float"}
SHARED = re.compile(r"extern __shared__ (\w+) (\w+)\[\];")
KERNEL = re.compile(r'extern "C" void\s+(\w+)\(const\s+(\w+) \w+\)')


def parenthesised(text, start):
    depth = 1
    for end in range(start, len(text)):
        depth += {"(": 1, ")": -1}.get(text[end], 0)
        if depth == 0:
            return text[start:end]
    raise ValueError(f"unbalanced: {text}")


def call_for(statement):
    ptx, operands = statement.groups()
    arguments = [ptx]
    for constraint in CONSTRAINT.finditer(operands):
        value = parenthesised(operands, constraint.end())
        if constraint[1]:
            arguments.append(f"moefuse::emulator::output({value})")
        else:
            kind = TYPES.get(constraint[2], "unsigned long long")
            arguments.append(f"moefuse::emulator::input(({kind})({value}))")
    return ";" if ptx.strip() == '""' else f"moefuse::emulator::run({', '.join(arguments)});"


def translated(text):
    text = ASM.sub(call_for, text)
    text = SHARED.sub(r"auto* \2 = (\1*)moefuse::emulator::position().shared_memory;", text)
    for name, params in KERNEL.findall(text):
        kind = f"moefuse::cuda::{params}"
        text += f"""
            extern "C" void {name}_entry(const void* p) {{ moefuse::cuda::{name}(*({kind}*)p); }}
            extern "C" {{ int {name}_bytes = sizeof({kind}); }}"""
    return text


def main(source, library, cache, compiler, *includes):
    command = [compiler, "-std=c++20", "-w", "-Wno-psabi", "-xc++"]
    search = [f"-I{folder}" for folder in includes]
    preprocess = [*command, "-E", "-P", *search, "-include", "cuda/emulator/builtins.cuh", source]
    text = translated(subprocess.check_output(preprocess, text=True))
    built = Path(cache, hashlib.sha256(text.encode()).hexdigest()[:20] + ".so")
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        options = ["-O1", "-fno-strict-aliasing", "-ffp-contract=off", "-fPIC", "-shared"]
        # A GPU faults on a misaligned access.
        checks = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
        partial = built.with_suffix(f".{os.getpid()}")
        # What an earlier call left on the stack may be just the right value.
        if int(subprocess.check_output([compiler, "-dumpversion"]).split(b".")[0]) >= 12:
            checks += ["-ftrivial-auto-var-init=pattern"]
        # Programs define the same names in different ways.
        linking = ["-fno-gnu-unique", "-Wl,-Bsymbolic", f"-L{Path(cache).parent}", "-lcuda"]
        build = [*command, *options, *checks, "-o", partial, "-", *linking]
        subprocess.run(build, input=text, text=True, check=True)
        partial.rename(built)
    Path(library).symlink_to(built)


if __name__ == "__main__":
    main(*sys.argv[1:])
