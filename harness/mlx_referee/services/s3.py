"""An S3 bucket through boto3, set up as Cloudflare R2 needs it."""

import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import urlsplit

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError
from urllib3.exceptions import HTTPError

from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.storage.files import read_up_to

_log = logging.getLogger(__name__)
T = TypeVar("T")
ATTEMPTS = 3
RETRY_SECONDS = 0.5
_ADVICE = {
    401: "Check R2_ACCESS_KEY_ID and R2_SECRET_ACCESS_KEY.",
    403: "Check R2_ACCESS_KEY_ID and R2_SECRET_ACCESS_KEY, and that the key may use this bucket.",
    404: "Check the bucket and the prefix, or upload the bundle with `referee private`.",
}


@dataclass(frozen=True)
class Address:
    endpoint: str
    bucket: str
    prefix: str


def parse_address(url: str, env: Mapping[str, str]) -> Address:
    """Parse s3://bucket/prefix at R2_BUCKET_ENDPOINT, or https://host/bucket/prefix by itself."""
    scheme, _, rest = url.strip().partition("://")
    if scheme.lower() not in ("s3", "r2", "http", "https"):
        raise UsageError("The private location must be a folder, or s3://bucket/prefix.")
    own_host = scheme.lower().startswith("http")
    given = url.strip() if own_host else env.get("R2_BUCKET_ENDPOINT", "").strip()
    if not given:
        raise RunError(Code.PRIVATE_UNAVAILABLE, "R2_BUCKET_ENDPOINT is not set.")
    try:
        endpoint = urlsplit(given if "://" in given else f"https://{given}")
    except ValueError:
        raise UsageError("R2_BUCKET_ENDPOINT must look like https://host/bucket.") from None
    # R2's dashboard shows the endpoint with the bucket on its end, which boto3 would double.
    parts = [part for part in ("" if own_host else rest).split("/") if part]
    parts = parts or [part for part in endpoint.path.split("/") if part]
    if not parts:
        raise UsageError(
            "No bucket is named. Use s3://bucket, which in a workflow goes in the variable"
            " REFEREE_PRIVATE. Or end R2_BUCKET_ENDPOINT with /bucket."
        )
    prefix = "".join(f"{part}/" for part in parts[1:])
    return Address(f"{endpoint.scheme}://{endpoint.netloc}", parts[0], prefix)


def workflow_location(url: str, env: Mapping[str, str]) -> str | None:
    """Return what the workflows must be told, or None if their default, s3://, is this place."""
    address = parse_address(url, env)
    with suppress(UsageError, RunError):
        if parse_address("s3://", env) == address:
            return None
    return f"s3://{address.bucket}/{address.prefix}".rstrip("/")


class S3Store:
    def __init__(self, url: str) -> None:
        self._address = parse_address(url, os.environ)
        # Only these two variables: boto3's own search would also try files and a metadata service.
        names = ("R2_ACCESS_KEY_ID", "R2_SECRET_ACCESS_KEY")
        key, secret = (os.environ.get(name, "").strip() for name in names)
        if not key or not secret:
            raise RunError(Code.PRIVATE_UNAVAILABLE, f"Set both {' and '.join(names)}.")
        config = Config(
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"addressing_style": "path"},
            defaults_mode="standard",
            connect_timeout=10,
            read_timeout=60,
            retries={"total_max_attempts": 1},  # boto3 would not retry a body that breaks off
        )
        try:
            self._client = boto3.session.Session().client(
                "s3",
                endpoint_url=self._address.endpoint,
                region_name="auto",
                aws_access_key_id=key,
                aws_secret_access_key=secret,
                config=config,
            )
        except ValueError:
            raise UsageError("R2_BUCKET_ENDPOINT must look like https://host/bucket.") from None

    def reach(self) -> None:
        _with_retries(lambda: self._client.list_objects_v2(Bucket=self._address.bucket, MaxKeys=1))

    def get(self, name: str, max_bytes: int) -> bytes:
        def download() -> bytes:
            found = self._client.get_object(Bucket=self._address.bucket, Key=self._key(name))
            return read_up_to(found["Body"].iter_chunks(1 << 20), max_bytes)

        return _with_retries(download)

    def put(self, name: str, content: bytes) -> None:
        _log.debug("Writing an object to the bucket.")
        bucket = self._address.bucket
        _with_retries(
            lambda: self._client.put_object(Bucket=bucket, Key=self._key(name), Body=content)
        )

    def _key(self, name: str) -> str:
        return self._address.prefix + name


def _with_retries(call: Callable[[], T]) -> T:
    """Retry a call. Pass on only an error's kind: boto3's messages quote the secret endpoint."""
    for attempt in range(ATTEMPTS):
        time.sleep(RETRY_SECONDS * attempt**2)
        try:
            return call()
        except ParamValidationError:
            raise UsageError("The bucket's name is not valid. Use s3://bucket/prefix.") from None
        except ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            code = re.sub(r"\W", "", error.response.get("Error", {}).get("Code", ""))[:40]
            detail = f"The store answered {status} {code}. {_ADVICE.get(status, '')}".strip()
            if status < 500 and status != 429:
                break
        except (BotoCoreError, HTTPError, ValueError) as error:
            detail = f"The connection to the store failed ({type(error).__name__})."
        _log.debug("Attempt %d: %s", attempt + 1, detail)
    raise RunError(Code.PRIVATE_UNAVAILABLE, detail)
