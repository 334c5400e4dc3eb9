# vLLM's official wheels, each in an environment that takes PyTorch and pytest from $(VENV).
VLLM_CACHE ?= build-vllm
VLLM_TESTS := test-vllm-0.26.0 test-vllm-0.36.0
# The whole of vLLM 0.26 and its pins, for a GPU.
WHOLE_VLLM := $(abspath $(VLLM_CACHE))/whole

.PHONY: test-engines test-vllm test-vllm-gpu $(VLLM_TESTS)

test-full: test-engines

test-engines: test-vllm test-sglang
	$(PYTHON) -m pytest tests/engines/test_resolution.py

test-vllm: $(VLLM_TESTS)

$(VLLM_TESTS): test-vllm-%: build $(VLLM_CACHE)/%/.installed
	$(RUN) $(VLLM_CACHE)/$*/bin/python -m pytest tests/engines/vllm

test-vllm-gpu: build-tools
	test -x $(WHOLE_VLLM)/bin/python || $(PYTHON) -m venv $(WHOLE_VLLM)
	$(subst $(PYTHON),$(WHOLE_VLLM)/bin/python,$(PIP_INSTALL)) vllm==0.26.0 pytest .
	PATH="$(WHOLE_VLLM)/bin:$$PATH" python -m pytest -s tests/engines/vllm/test_gpu*.py

$(VLLM_CACHE)/%/.installed: tests/engines/vllm/install.py | $(VENV)/.installed-test
	$(PYTHON) $< $* $(abspath $(@D))
	@touch $@
