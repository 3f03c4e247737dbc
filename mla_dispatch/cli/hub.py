"""Gets a model's config.json, and nothing else, by its Hugging Face id."""

import os
import re

from mla_dispatch.errors import ConfigError

MODEL_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
ADVICE = "Give a local config.json, its folder, or a preset"


def is_model_id(text: str) -> bool:
    """A local path comes first."""
    return bool(MODEL_ID.fullmatch(text)) and not text.endswith(".json") and not os.path.exists(text)


def fetch_config(model_id: str) -> str:
    """The file's path in the Hub's cache, which also serves it offline."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return hf_hub_download(model_id, "config.json")
    except errors.LocalEntryNotFoundError as error:
        cause = "the Hugging Face Hub is offline or cannot be reached, and its cache has no such config"
        raise ConfigError(f"{model_id} is not a local path, and {cause}. {ADVICE}") from error
    except errors.GatedRepoError as error:
        raise ConfigError(f"{model_id} is gated: ask for access on Hugging Face, and set HF_TOKEN. {ADVICE}") from error
    except errors.RepositoryNotFoundError as error:
        cause = "Hugging Face has no such model (a private one needs HF_TOKEN)"
        raise ConfigError(f"{model_id} is not a local path, and {cause}. {ADVICE}") from error
    except Exception as error:  # its HTTP client, and so the errors' types, differ between releases
        cause = " ".join(str(error).split())
        raise ConfigError(f"cannot get the config.json of {model_id} from Hugging Face: {cause}. {ADVICE}") from error
