"""The SGLang plug-in. SGLang calls `register` in each of its processes."""

from moefuse._engines import enabled


def register() -> None:
    if enabled():
        from moefuse._engines.sglang.hooks import install

        install()
