"""Stand-ins for releases of the driver and of NVRTC, which tell their version and do nothing."""

import subprocess

NVRTC_FUNCTIONS = """CreateProgram DestroyProgram CompileProgram GetProgramLogSize GetProgramLog
                     GetCUBINSize GetCUBIN GetPTXSize GetPTX"""


class CudaLibraries:
    """Each lies alone in a folder."""

    def __init__(self, root):
        self.root = root

    def driver(self, major):
        source = f"int cuDriverGetVersion(int* v) {{ *v = {major}080; return 0; }}"
        return self._build(f"driver-{major}/libcuda.so.1", source)

    def nvrtc(self, release):
        major, minor = release.split(".")
        source = f"int nvrtcVersion(int* a, int* b) {{ *a = {major}; *b = {minor}; return 0; }}"
        source += "".join(f"int nvrtc{name}() {{ return 0; }}" for name in NVRTC_FUNCTIONS.split())
        return self._build(f"nvrtc-{release}/lib/libnvrtc.so.{major}", source)

    def _build(self, name, source):
        file = self.root / name
        if not file.exists():
            file.parent.mkdir(parents=True)
            command = ["cc", "-xc", "-shared", "-fPIC", "-o", file, "-"]
            subprocess.run(command, input=source, text=True, check=True)
        return file
