# The real quantisers, in an environment that takes PyTorch and Transformers from $(VENV). The
# checkpoints that they write are kept beside it.
WRITERS_CACHE ?= build-writers
WRITERS_PYTHON := $(abspath $(WRITERS_CACHE))/env/bin/python
WRITERS_INSTALL := $(subst $(PYTHON),$(WRITERS_PYTHON),$(PIP_INSTALL))
WRITERS := auto-round==0.16.1 compressed-tensors==0.20.1 llmcompressor==0.15.0 \
  nvidia-modelopt==0.49.0 torchvision==0.26.0
# AutoAWQ's last release needs these older ones. They go on the path of its script alone.
OLDER_FOR_AWQ := datasets==3.6.0 huggingface-hub==0.36.2 tokenizers==0.21.4 transformers==4.51.3
PURELIB := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: test-writers
test-full: test-writers

test-writers: build $(WRITERS_CACHE)/env/.installed
	$(RUN) WRITERS_CACHE="$(WRITERS_CACHE)" $(WRITERS_PYTHON) -m pytest tests/writers

$(WRITERS_CACHE)/env/.installed: tests/writers/targets.mk | $(VENV)/.installed-test
	rm -rf "$(WRITERS_CACHE)/awq" "$(WRITERS_CACHE)/checkpoints"
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(PYTHON) $(PURELIB) >"$$($(WRITERS_PYTHON) $(PURELIB))/outer.pth"
	$(WRITERS_INSTALL) $(WRITERS)
	$(WRITERS_INSTALL) --no-deps autoawq==0.2.9
	$(PIP_INSTALL) --no-deps --target "$(WRITERS_CACHE)/awq" $(OLDER_FOR_AWQ)
	@touch $@
