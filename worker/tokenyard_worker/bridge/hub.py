"""Finds the model, its commit and its adapters. This needs no vLLM, so a wrong name fails quickly."""

import argparse
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from grpc import StatusCode
from huggingface_hub import HfApi, ResolvedRevision, constants, errors, snapshot_download

from tokenyard_api.errors import WorkerError
from tokenyard_api.failures import EngineFailure, Reason
from tokenyard_api.options import BridgeOptions


def find_model(options: BridgeOptions, flags: Sequence[str]) -> ResolvedRevision | None:
    """The revision, tied to one commit. A model that is not on the hub has none."""
    model = options.model
    if "://" in model or Path(model).exists() or os.environ.get("VLLM_USE_MODELSCOPE"):
        return None
    if model.startswith(("/", ".")):
        raise EngineFailure(Reason.MODEL_NOT_FOUND, f"The path {model} does not exist.")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--revision", nargs="?", default=options.revision)
    parser.add_argument("--hf-token", "--hf_token", nargs="?")
    given, _ = parser.parse_known_args(flags)
    revision = os.environ.get("TOKENYARD_COMMIT") or given.revision
    try:
        commit = _commit(HfApi(token=given.hf_token), model, revision, "config.json")
    except errors.HFValidationError:
        # vLLM knows further forms of names.
        return None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        raise _failure(error, model, revision) from None
    return ResolvedRevision(resolved=commit, initial=given.revision, repo_id=model, repo_type="model")


def pin(args: argparse.Namespace, revision: ResolvedRevision) -> None:
    """Makes vLLM load that commit. It would take a ResolvedRevision for its text, and resolve that anew."""
    asked = args.revision or None
    if asked != (revision.initial or None):
        raise EngineFailure(Reason.BAD_ENGINE_FLAG, f"Set the revision {asked} in the field `revision`.")
    args.revision = revision.resolved
    # vLLM looks for the model's revision in these repositories too, which do not have its commit.
    if args.tokenizer and not args.tokenizer_revision:
        args.tokenizer_revision = revision.resolved if args.tokenizer == args.model else str(revision)
    if (other := args.hf_config_path) and other != args.model and not Path(other).exists():
        commit = _commit(HfApi(token=args.hf_token), other, asked, "config.json")
        args.hf_config_path = snapshot_download(
            other, revision=commit, allow_patterns=["*.json", "*.py"], token=args.hf_token
        )


def find_adapter(source: str) -> str:
    """The folder of a path, or of NAME[@REVISION] on the hub."""
    folder, (name, _, revision) = source, source.partition("@")
    if not (source.startswith("/") or Path(source).exists()):
        try:
            commit = _commit(HfApi(), name, revision or None, "adapter_config.json")
            folder = snapshot_download(name, revision=commit, allow_patterns="adapter_*")
        except (OSError, ValueError) as error:
            raise WorkerError(StatusCode.NOT_FOUND, _failure(error, name, revision).line) from None
    if not Path(folder, "adapter_config.json").is_file():
        raise WorkerError(StatusCode.NOT_FOUND, f"There is no adapter_config.json in {source}.")
    return folder


def downloaded_bytes(model: str, download_dir: str | None) -> int:
    blobs = Path(download_dir or constants.HF_HUB_CACHE, "models--" + model.replace("/", "--"), "blobs")
    total = 0
    for blob in blobs.glob("*"):
        # A file is renamed when it is complete.
        with suppress(FileNotFoundError):
            total += blob.stat().st_size
    return total


def _commit(hub: HfApi, model: str, revision: str | None, file: str) -> str:
    """Only fetching a file shows what can be loaded.

    Anyone may look a gated model up, and a mirror's look-up may name a commit that it lacks.
    """
    try:
        return Path(hub.hf_hub_download(model, file, revision=revision)).parent.name
    except errors.RemoteEntryNotFoundError:
        return str(hub.resolve_revision(model, revision=revision).resolved)


def _failure(error: Exception, model: str, revision: str | None) -> EngineFailure:
    if isinstance(error, errors.GatedRepoError):
        line = f"{model} is gated, and there is no Hugging Face token that has been granted access to it."
        return EngineFailure(Reason.MODEL_GATED, line)
    if isinstance(error, errors.RevisionNotFoundError):
        line = f"{model} has no revision {revision}."
    elif isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 404):
        line = f"{model} does not exist on the hub, or it is private and there is no valid token for it."
    else:
        line = f"{model} is not in the cache, and the hub did not give it: {error.__cause__ or error}"
    return EngineFailure(Reason.MODEL_NOT_FOUND, line)
