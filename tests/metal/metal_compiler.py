"""Compiles a Metal shader with clang into a library that exports `emulated_thread`.

As a command, it takes the shader's file and the library's.
"""

import platform
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
CLANG = ["clang++", "-xc++", "-std=c++14", "-nostdinc", f"-I{HERE / 'include'}"]
CLANG += ["-D__METAL_VERSION__=310", "-fno-exceptions", "-fno-rtti"]
# For conversions of `half`, and so that fast-math can fuse multiplies and adds.
if platform.machine() == "x86_64":
    CLANG += ["-mf16c", "-mfma"]

SPACE = r"\b(device|constant|thread|threadgroup)\b"
# As clang-format writes a declarator: `float* name`, where a product is `a * b`.
POINTER = r"[\w>][*&]+[ ,)>]"


def compile_library(source, library, fast_math=False):
    """Returns the kernel's name and its buffers' types. Raises SyntaxError, as PyTorch does."""
    # Leaves out the branches for other compilers, and keeps Metal's keywords as words.
    text = source.replace("#include <metal_stdlib>", "")
    check_rules(clang(text, "-E", "-P"))

    name, parameters = re.search(r"kernel void (\w+)\((.*?\]\])\) \{", source, re.S).groups()
    buffers, arguments = {}, []
    for kind, attribute in re.findall(r"\s*([^,]+?) \w+ \[\[(.*?)\]\]", parameters):
        if attribute == "thread_position_in_grid":
            arguments.append("uint2{x, y}")
            continue
        index = int(re.fullmatch(r"buffer\((\d+)\)", attribute)[1])
        buffers[index] = kind
        arguments.append(f"{'*' * kind.endswith('&')}({kind[:-1]}*)(int64_t)buffers[{index}]")

    text = re.sub(r" \[\[(buffer\(\d+\)|thread_position_in_grid)\]\]", "", source)
    # Threadgroups run one after another, so they can all have the same memory.
    text = re.sub(r"^  threadgroup (?=\w+ \w+\[)", "  static threadgroup ", text, flags=re.M)
    text += f"""
extern "C" void emulated_thread(void* const* buffers, unsigned x, unsigned y) {{
  {name}({", ".join(arguments)});
}}"""
    maths = "-ffast-math" if fast_math else "-ffp-contract=off"
    warnings = ["-Wall", "-Wdouble-promotion", "-Wvla", "-Wno-unused", "-Werror"]
    # Without -nostdlib, fast-math would link in code that changes the whole process's denormals.
    clang(text, "-O2", maths, *warnings, "-fPIC", "-shared", "-nostdlib", "-o", library)
    return name, [buffers[index] for index in range(len(buffers))]


def check_rules(text):
    """What Metal forbids and C++ does not."""
    text = re.sub(r'^#.*|"[^"]*"', "", text, flags=re.M)
    if word := re.search(r"\b(double|long long|goto|new|delete|virtual|__builtin\w*)\b", text):
        raise SyntaxError(f"Metal has no {word[0]}")
    for clause in re.findall(r"[^;,(){}]*[,)]?", text):
        if re.search(POINTER, clause) and not re.search(SPACE, clause):
            raise SyntaxError(f"a pointer or reference needs an address space: {clause.strip()}")
    if variable := re.search(r"^(?!constant |using |namespace )\w[^(;{}\n]*=.*", text, re.M):
        raise SyntaxError(f"a global needs the constant address space: {variable[0]}")


def clang(text, *options):
    result = subprocess.run([*CLANG, *options, "-"], input=text, capture_output=True, text=True)
    if result.returncode != 0:
        raise SyntaxError(result.stderr)
    return result.stdout


if __name__ == "__main__":
    compile_library(Path(sys.argv[1]).read_text(), sys.argv[2])
