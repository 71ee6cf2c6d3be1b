"""Models in S3, which vLLM reads with the Run:ai Model Streamer."""

import hashlib
from pathlib import Path, PurePath

from vllm.transformers_utils.runai_utils import ObjectStorageModel

from tokenyard_worker.weights import is_model_file


def store_digest(url: str) -> str:
    """From the ETags of the model's objects. Copies of those that are gone from the store are removed."""
    etags = _etags(url)
    # vLLM copies all but the weights into this folder, and would go on reading them there.
    copies = Path(ObjectStorageModel(url).dir)
    for copy in copies.rglob("*"):
        if copy.is_file() and str(copy.relative_to(copies)) not in etags:
            copy.unlink(missing_ok=True)
    read = sorted((name, etag) for name, etag in etags.items() if is_model_file(PurePath(name)))
    return hashlib.sha256(repr(read).encode()).hexdigest()[:40]


def _etags(url: str) -> dict[str, str]:
    # The streamer's own client, which honours its variables. Not every base image has it.
    from runai_model_streamer_s3.files.files import _build_s3_client

    bucket, _, folder = url.removeprefix("s3://").partition("/")
    prefix = folder.rstrip("/") + "/" if folder else ""
    pages = _build_s3_client(None).get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    objects = (each for page in pages for each in page.get("Contents", ()))
    return {each["Key"].removeprefix(prefix): each["ETag"] for each in objects}
