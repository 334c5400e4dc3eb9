"""The vLLM plug-in. See docs/serving.md."""

from moefuse._engines import enabled


def register() -> None:
    """The `vllm.general_plugins` entry point, which vLLM calls in each of its processes."""
    if enabled():
        from moefuse._engines.vllm.versions import install_if_known

        install_if_known()
