"""Gets a model's config.json, and nothing else, by its Hugging Face id."""

import os
import re

from mla_dispatch.errors import ConfigError

MODEL_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
ANSWER_SECONDS = 10


def is_model_id(text: str) -> bool:
    """A local path comes first."""
    return bool(MODEL_ID.fullmatch(text)) and not text.endswith(".json") and not os.path.exists(text)


def fetch_config(model_id: str) -> str:
    """The file's path in the Hub's cache, which also serves it offline."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    # Its HTTP client, and so the errors' types, differ between releases.
    failure = None
    try:  # once: left to itself, the download would retry for half a minute
        get_hf_file_metadata(hf_hub_url(model_id, "config.json"), timeout=ANSWER_SECONDS)
    except Exception as error:
        failure = error
    try:
        return hf_hub_download(model_id, "config.json", local_files_only=failure is not None)
    except Exception as error:
        raise ConfigError(
            f"{model_id} is not a local path, and {_cause(failure or error)}. "
            "Give a local config.json, its folder, or a preset"
        ) from error


def _cause(error: Exception) -> str:
    from huggingface_hub import errors

    detail = " ".join(str(error).split())
    if isinstance(error, errors.GatedRepoError):
        return "it is gated on Hugging Face: ask for access there, and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "Hugging Face has no such model (a private one needs HF_TOKEN)"
    if isinstance(error, errors.HfHubHTTPError | errors.HFValidationError):
        return f"Hugging Face gives no config.json for it ({detail})"
    return f"the Hugging Face Hub is offline or cannot be reached, and has no cached copy ({detail})"
