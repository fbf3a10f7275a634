"""An S3 bucket through boto3, set up as Cloudflare R2 needs it."""

import logging
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import SplitResult, urlsplit

import boto3
import tenacity
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError
from urllib3.exceptions import HTTPError

from mlx_referee.errors import Code, RunError, UsageError
from mlx_referee.storage.files import read_up_to

_log = logging.getLogger(__name__)
T = TypeVar("T")
ATTEMPTS = 3
RETRY_SECONDS = 0.5
"""The first wait. Each later one is four times as long."""
_BLOCK_BYTES = 1 << 20
_BAD_ENDPOINT = "R2_BUCKET_ENDPOINT must look like https://host/bucket."
_ADVICE = {
    401: "Check R2_ACCESS_KEY_ID and R2_SECRET_ACCESS_KEY.",
    403: "Check R2_ACCESS_KEY_ID and R2_SECRET_ACCESS_KEY, and that the key may use this bucket.",
    404: "Check the bucket and the prefix, or upload the bundle with `referee private`.",
}


class _TransientStoreError(RunError):
    """A failure that another attempt may not meet."""


@dataclass(frozen=True)
class Address:
    endpoint: str
    bucket: str
    prefix: str


def parse_address(url: str, env: Mapping[str, str]) -> Address:
    """Parse s3://bucket/prefix at R2_BUCKET_ENDPOINT, or https://host/bucket/prefix by itself."""
    url = url.strip()
    scheme, _, rest = url.partition("://")
    if scheme.lower() in ("http", "https"):
        endpoint = _parse_endpoint(url)
        parts = _path_parts(endpoint.path)
    elif scheme.lower() in ("s3", "r2"):
        endpoint = _parse_endpoint(env.get("R2_BUCKET_ENDPOINT", "").strip())
        # R2's dashboard shows the endpoint with the bucket on its end, which boto3 would double.
        parts = _path_parts(rest) or _path_parts(endpoint.path)
    else:
        raise UsageError("The private location must be a folder, or s3://bucket/prefix.")
    if not parts:
        raise UsageError(
            "No bucket is named. Use s3://bucket, which in a workflow goes in the variable"
            " REFEREE_PRIVATE. Or end R2_BUCKET_ENDPOINT with /bucket."
        )
    bucket, *folders = parts
    return Address(
        endpoint=f"{endpoint.scheme}://{endpoint.netloc}",
        bucket=bucket,
        prefix="".join(f"{folder}/" for folder in folders),
    )


def _parse_endpoint(endpoint: str) -> SplitResult:
    if not endpoint:
        raise RunError(Code.PRIVATE_UNAVAILABLE, "R2_BUCKET_ENDPOINT is not set.")
    if "://" not in endpoint:
        endpoint = f"https://{endpoint}"
    try:
        return urlsplit(endpoint)
    except ValueError:
        raise UsageError(_BAD_ENDPOINT) from None


def _path_parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part]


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
        key = os.environ.get("R2_ACCESS_KEY_ID", "").strip()
        secret = os.environ.get("R2_SECRET_ACCESS_KEY", "").strip()
        if not key or not secret:
            raise RunError(
                Code.PRIVATE_UNAVAILABLE, "Set both R2_ACCESS_KEY_ID and R2_SECRET_ACCESS_KEY."
            )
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
            raise UsageError(_BAD_ENDPOINT) from None

    def reach(self) -> None:
        _with_retries(lambda: self._client.list_objects_v2(Bucket=self._address.bucket, MaxKeys=1))

    def get(self, name: str, max_bytes: int) -> bytes:
        def download() -> bytes:
            found = self._client.get_object(Bucket=self._address.bucket, Key=self._key(name))
            return read_up_to(found["Body"].iter_chunks(_BLOCK_BYTES), max_bytes)

        return _with_retries(download)

    def put(self, name: str, content: bytes) -> None:
        _log.debug("Writing an object to the bucket.")
        bucket = self._address.bucket
        _with_retries(
            lambda: self._client.put_object(Bucket=bucket, Key=self._key(name), Body=content)
        )

    def _key(self, name: str) -> str:
        return self._address.prefix + name


@tenacity.retry(
    retry=tenacity.retry_if_exception_type(_TransientStoreError),
    stop=tenacity.stop_after_attempt(ATTEMPTS),
    wait=tenacity.wait_exponential(multiplier=RETRY_SECONDS, exp_base=4),
    reraise=True,
)
def _with_retries(call: Callable[[], T]) -> T:
    """Retry a call. Pass on only an error's kind: boto3's messages quote the secret endpoint."""
    try:
        return call()
    except ParamValidationError:
        raise UsageError("The bucket's name is not valid. Use s3://bucket/prefix.") from None
    except ClientError as error:
        failure = _explain_status(error)
    except (BotoCoreError, HTTPError, ValueError) as error:
        detail = f"The connection to the store failed ({type(error).__name__})."
        failure = _TransientStoreError(Code.PRIVATE_UNAVAILABLE, detail)
    _log.debug("An attempt failed: %s", failure.detail)
    raise failure


def _explain_status(error: ClientError) -> RunError:
    status = error.response["ResponseMetadata"]["HTTPStatusCode"]
    stated_code = error.response.get("Error", {}).get("Code", "")
    safe_code = re.sub(r"\W", "", stated_code)[:40]
    detail = f"The store answered {status} {safe_code}."
    if status in _ADVICE:
        detail += f" {_ADVICE[status]}"
    if status >= 500 or status == 429:
        return _TransientStoreError(Code.PRIVATE_UNAVAILABLE, detail)
    return RunError(Code.PRIVATE_UNAVAILABLE, detail)
