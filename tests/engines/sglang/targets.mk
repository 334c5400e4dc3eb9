# SGLang's official wheels, each in an environment that takes PyTorch and pytest from $(VENV).
SGLANG_CACHE ?= build-sglang
SGLANG_VERSIONS := 0.5.17 1.0.1
# Of SGLang's dependencies, those that it imports to build and load a model with no GPU.
SGLANG_NEEDS := aiohttp compressed-tensors==0.18.0 dill einops fastapi ipython jsonschema msgspec \
  orjson partial-json-parser psutil pybase64 python-multipart pyzmq requests sentencepiece \
  setproctitle torchvision==0.26.0 uvicorn
SGLANG_NEEDS_0.5.17 := openai==2.6.1 transformers==5.12.1 xgrammar==0.2.1
SGLANG_NEEDS_1.0.1 := blake3 meteorjson openai==2.8.0 transformers==5.19.0 xgrammar==0.2.9
# The whole of SGLang 0.5.17 and its pins, for a GPU.
WHOLE_SGLANG := $(abspath $(SGLANG_CACHE))/whole
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

SGLANG_TESTS := $(SGLANG_VERSIONS:%=test-sglang-%)
.PHONY: test-sglang test-sglang-gpu $(SGLANG_TESTS)

test-sglang: $(SGLANG_TESTS)

# Where it sees a GPU, SGLang imports kernels that these environments lack.
$(SGLANG_TESTS): test-sglang-%: build $(SGLANG_CACHE)/%/.installed
	$(RUN) CUDA_VISIBLE_DEVICES= $(SGLANG_CACHE)/$*/bin/python -m pytest tests/engines/sglang

test-sglang-gpu: build-tools
	test -x $(WHOLE_SGLANG)/bin/python || $(PYTHON) -m venv $(WHOLE_SGLANG)
	$(subst $(PYTHON),$(WHOLE_SGLANG)/bin/python,$(PIP_INSTALL)) sglang==0.5.17 pytest .
	PATH="$(WHOLE_SGLANG)/bin:$$PATH" python -m pytest -s tests/engines/sglang

$(SGLANG_CACHE)/%/.installed: tests/engines/sglang/targets.mk | $(VENV)/.installed-test
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(PYTHON) $(SITE_PACKAGES) >"$$($(@D)/bin/python $(SITE_PACKAGES))/outer.pth"
	$(subst $(PYTHON),$(@D)/bin/python,$(PIP_INSTALL)) $(SGLANG_NEEDS) $(SGLANG_NEEDS_$*)
	$(subst $(PYTHON),$(@D)/bin/python,$(PIP_INSTALL)) --no-deps sglang==$*
	@touch $@
