"""Loads a config, and holds it to what only the other parts can judge."""

import functools
from collections.abc import Iterator
from pathlib import Path

from gateway.config.faults import KeyPath
from gateway.config.loading import load_config
from gateway.config.models import ModelConfig
from gateway.config.schema import Config
from gateway.models.files import ModelFiles, ModelFilesError, ModelFolder, load_model_files
from gateway.observe.observer import TracingUnavailable, check_tracing


class Loader:
    """Local model files are read too, so that a broken template is an invalid edit.

    Files from the hub are not: a failed download disables only its model.
    """

    def __init__(self) -> None:
        # Those of the config that was loaded last. While they are held, its models share them.
        self._files: list[ModelFiles] = []

    def load(self, path: Path) -> Config:
        """Blocks. Raises `ConfigError`."""
        return load_config(path, self.faults, revoking=True)

    def faults(self, config: Config) -> Iterator[tuple[KeyPath, str]]:
        try:
            check_tracing(config.tracing)
        except TracingUnavailable as error:
            yield ("tracing", "endpoint"), str(error)
        folders = functools.cache(ModelFolder)
        files: dict[object, ModelFiles] = {}
        for name, model in config.models.items():
            local = _without_hub_files(model)
            origin = (local.tokenizer, local.tokenizer_revision)
            use = (origin, local.chat_template, local.control_tokens)
            if use in files or not (local.tokenizer or local.chat_template):
                continue
            try:
                files[use] = load_model_files(local, config.limits, None, folders(*origin))
            except ModelFilesError as error:
                is_template = str(error).startswith("chat_template") or not local.tokenizer
                setting = "chat_template" if is_template else "tokenizer"
                yield ("models", name, setting), str(error).removeprefix(f"{setting}: ")
        self._files = list(files.values())


def _without_hub_files(model: ModelConfig) -> ModelConfig:
    if model.tokenizer and not Path(model.tokenizer).is_absolute():
        return model.model_copy(update={"tokenizer": None})
    return model
