"""Downloads from a model hub, with its failures put in the user's terms."""

from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from swarm_node.config.run import HubSource
from swarm_node.errors import UserError


def download(repo: str, revision: str | None, name: str) -> Path | None:
    """A file's place in the hub cache, or None if the model has no such file."""
    try:
        return Path(huggingface_hub.hf_hub_download(repo, name, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:
        raise _explain(repo, revision, error) from error


def exists(source: HubSource, name: str) -> bool:
    if isinstance(huggingface_hub.try_to_load_from_cache(source.repo, name, revision=source.revision), str):
        return True
    try:
        url = huggingface_hub.hf_hub_url(source.repo, name, revision=source.revision)
        huggingface_hub.get_hf_file_metadata(url)
    except errors.RemoteEntryNotFoundError:
        return False
    except Exception as error:
        raise _explain(source.repo, source.revision, error) from error
    return True


def _explain(repo: str, revision: str | None, error: Exception) -> UserError:
    if isinstance(error, errors.GatedRepoError):
        return UserError(f"The model {repo} is gated. Accept its terms on its hub page, then run `hf auth login`.")
    if isinstance(error, errors.RevisionNotFoundError):
        return UserError(f"The model {repo} has no revision '{revision}'. Correct or remove model.revision.")
    if isinstance(error, errors.HFValidationError):
        return UserError(f"'{repo}' is neither a folder nor a hub name like owner/model. Correct model.pretrained.")
    status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        at, keys = (f" at revision {revision}", " and model.revision") if revision else ("", "")
        return UserError(
            f"'{repo}' is neither a folder nor a model that the hub will serve{at}. "
            f"Check model.pretrained{keys}; for a private or gated model, run `hf auth login`."
        )
    reason = (str(error).strip() or type(error).__name__).splitlines()[0]
    return UserError(f"Cannot download {repo}: {reason} Check the connection and the free disk space, and try again.")
