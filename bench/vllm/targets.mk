# vLLM pins its dependencies, so it gets an environment of its own.
BENCH_VLLM := $(abspath build-bench-vllm)

.PHONY: bench-vllm

bench-vllm: build-tools
	test -x $(BENCH_VLLM)/bin/python || $(PYTHON) -m venv $(BENCH_VLLM)
	$(BENCH_VLLM)/bin/python -m pip install --quiet --disable-pip-version-check vllm==0.26.0 .
	PATH="$(BENCH_VLLM)/bin:$$PATH" python bench/vllm/compare.py
