"""Reads a model's small files from a folder, the Hugging Face Hub or its cache."""

import logging
from pathlib import Path

logger = logging.getLogger(__name__)

_WANTED = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "config.json",
    "generation_config.json",
    "1_Pooling/config.json",
)


class ModelFilesError(Exception):
    """A model's files cannot be loaded. The message tells the operator what to change."""


def read_model_folder(name: str, revision: str, offline: bool) -> dict[str, bytes]:
    """The files that the gateway has a use for, by their path in the folder."""
    folder = Path(name)
    if not folder.is_absolute():
        folder = _snapshot(name, revision, offline)
    elif revision != "main":
        raise ModelFilesError(f"tokenizer: {name} is a folder, so it has no tokenizer_revision.")
    elif not folder.is_dir():
        raise ModelFilesError(f"tokenizer: {name} is not a folder.")
    try:
        files = {
            path.relative_to(folder).as_posix(): path.read_bytes()
            for pattern in _WANTED
            for path in sorted(folder.glob(pattern))
        }
    except OSError as error:
        raise ModelFilesError(
            f"tokenizer: cannot read {error.filename}: {error.strerror}."
        ) from None
    if not files:
        raise ModelFilesError(
            f"tokenizer: {name} has no tokenizer.json, tokenizer_config.json or chat template."
        )
    return files


def _snapshot(name: str, revision: str, offline: bool) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    # They would end up among the log lines.
    disable_progress_bars()

    def download(cached_only: bool) -> Path:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=list(_WANTED), local_files_only=cached_only
        )
        return Path(folder)

    problem = "its files are not all in the hub's cache, and nothing is downloaded offline"
    if not offline:
        try:
            return download(cached_only=False)
        except errors.HFValidationError:
            problem = "it is neither a folder nor a Hugging Face id"
        except errors.GatedRepoError:
            problem = "it is gated; accept its terms on the hub and set HF_TOKEN"
        except errors.RevisionNotFoundError:
            problem = f"it has no branch, tag or commit '{revision}' (tokenizer_revision)"
        except errors.RepositoryNotFoundError:
            problem = "there is no such folder or hub model; set HF_TOKEN if it is private"
        except Exception as error:
            # The library passes on the errors of whichever HTTP client and file system it uses.
            problem = f"the download failed ({type(error).__name__}: {_first_line(error)})"
    try:
        folder = download(cached_only=True)
    except (OSError, ValueError):
        raise ModelFilesError(f"tokenizer: cannot load {name}: {problem}.") from None
    if not offline:
        logger.warning("Using the cached files of %s: %s.", name, problem)
    return folder


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
