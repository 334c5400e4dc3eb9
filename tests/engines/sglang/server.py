"""A real SGLang server on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request

import psutil

START_SECONDS = 900
_FLAGS = (
    *("--host", "127.0.0.1", "--skip-tokenizer-init", "--skip-server-warmup"),
    *("--attention-backend", "triton", "--sampling-backend", "pytorch"),
    *("--grammar-backend", "none", "--disable-radix-cache", "--context-length", "256"),
    *("--max-total-tokens", "4096", "--max-running-requests", "8", "--mem-fraction-static", "0.9"),
    *("--cuda-graph-bs-decode", "1", "4", "--cuda-graph-bs-prefill", "32", "128"),
)
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    """Starts at once, so that several can start together. A request waits for it."""

    def __init__(self, model, home, *flags, enabled=True):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        home.mkdir()
        self.log = home / "server.log"
        environment = {**os.environ, "MOEFUSE_ENABLE": str(int(enabled))}
        environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{home}/store"
        command = [sys.executable, "-m", "sglang.launch_server", "--model-path", str(model)]
        command += ["--port", str(self._port), *_FLAGS, *flags]
        with self.log.open("w") as log:
            self._process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process.poll() is None:
            for child in psutil.Process(self._process.pid).children(recursive=True):
                child.kill()
            self._process.kill()
        self._process.wait()

    def wait(self):
        deadline = time.monotonic() + START_SECONDS
        while "ready to roll" not in self.log.read_text() or not self._is_listening():
            is_starting = self._process.poll() is None and time.monotonic() < deadline
            assert is_starting, self.log.read_text()[-4000:]
            time.sleep(0.2)

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    def post(self, path, **body):
        self.wait()
        url, headers = f"http://127.0.0.1:{self._port}/{path}", {"Content-Type": "application/json"}
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        with _DIRECT.open(request, timeout=START_SECONDS) as response:
            return json.load(response)

    def generate(self, prompts, tokens, **options):
        """Each prompt's `meta_info`, with the log-probabilities of all its tokens."""
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        options |= {"return_logprob": True, "logprob_start_len": 0}
        answers = self.post("generate", input_ids=prompts, sampling_params=sampling, **options)
        return [answer["meta_info"] for answer in answers]

    def load(self, model):
        answer = self.post("update_weights_from_disk", model_path=str(model))
        assert answer["success"], answer
