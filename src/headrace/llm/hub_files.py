"""A hub model's commit and its optional files. The hub is asked only what the cache cannot say."""

import logging
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

_log = logging.getLogger(__name__)

ERRORS = (errors.RevisionResolutionError, errors.EntryNotFoundError)
"""What the hub's client raises besides `OSError` and `ValueError`."""


def commit_of(name: str, revision: str | None) -> str:
    try:
        return hub.resolve_revision(name, revision=revision, local_files_only=True).resolved
    except errors.RevisionResolutionError as error:
        _log.debug("asking the hub for the commit of %s: %s", name, error)
    return hub.resolve_revision(name, revision=revision).resolved


def download(name: str, revision: str | None, file: str) -> Path | None:
    """None if the repository has no such file, or if offline mode leaves that unknown."""
    cached = hub.try_to_load_from_cache(name, file, revision=revision)
    if cached is not None:  # a path, or the record of an earlier 404
        return Path(cached) if isinstance(cached, str) else None
    listing = _cached_listing(name, revision)
    if listing is not None and file not in listing:
        return None
    if listing is None and hub.is_offline_mode():
        return None
    try:
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except errors.RemoteEntryNotFoundError:
        _log.debug("%s has no %s", name, file)
        return None
    except errors.LocalEntryNotFoundError as error:
        raise OSError(
            f"it is not in the cache, and the hub did not give it ({error.__cause__ or error}); "
            f"try again, or fetch the whole model with `hf download {name}`"
        ) from error


def _cached_listing(name: str, revision: str | None) -> set[str] | None:
    try:
        return {each.path for each in hub.get_cached_repo_tree(name, revision=revision)}
    except errors.CachedRepoTreeNotFoundError:
        _log.debug("the cache has no list of the files of %s", name)
        return None
