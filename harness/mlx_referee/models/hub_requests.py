"""One request through huggingface_hub: its waits are bounded, and its failure is explained."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import TypeVar

import httpx2
import huggingface_hub as hf
import tenacity
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
)
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from mlx_referee.errors import Code, RefereeError, RunError

_log = logging.getLogger(__name__)
T = TypeVar("T")
MAX_WAIT_SECONDS = 330
"""For one request. The hub counts requests in windows of five minutes."""
TIMEOUT_SECONDS = 30
"""How long the hub may stay silent, where the library sets no timeout."""
_UNSTATED_WAIT_SECONDS = 30
_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


class NotOnHubError(RefereeError):
    """The hub answered that it has no such thing for us. Whoever named it is at fault."""


class HubRateLimitError(RunError):
    """The hub answered HTTP 429, and is worth asking again in `seconds`."""

    def __init__(self, what: str, seconds: int) -> None:
        super().__init__(
            Code.DOWNLOAD_FAILED,
            f"{what}: Hugging Face's rate limit did not lift (HTTP 429). Try again later."
            " Without HF_TOKEN, everyone at this address shares one limit.",
        )
        self.seconds = seconds


def ask_hub(what: str, request: Callable[[], T]) -> T:
    """Call the library, and wait out a rate limit. Errors name the thing asked for as `what`."""

    def attempt() -> T:
        with _library_warnings_hidden(), _session_hooks(what), _errors_explained(what):
            return request()

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(HubRateLimitError),
        wait=_seconds_until_lifted,
        stop=_would_wait_too_long,
        before_sleep=_announce_wait,
        reraise=True,
    )
    return retrying(attempt)


def _seconds_until_lifted(state: tenacity.RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, HubRateLimitError)
    return error.seconds


def _would_wait_too_long(state: tenacity.RetryCallState) -> bool:
    return state.idle_for + state.upcoming_sleep > MAX_WAIT_SECONDS


def _announce_wait(state: tenacity.RetryCallState) -> None:
    _log.warning("Waiting %d s for Hugging Face's rate limit to lift.", state.upcoming_sleep)


@contextmanager
def _library_warnings_hidden() -> Iterator[None]:
    """Hide the library's warnings within the block, because they quote signed URLs."""
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _session_hooks(what: str) -> Iterator[None]:
    """Within the block, give this thread's requests a timeout, and raise at a rate limit.

    The library has no setting for either, and takes no client for one call. At a rate limit, it
    gives up early or waits in silence with no cap. Its session belongs to the whole process, so
    the hooks are added beside any others, pass over other threads, and are removed afterwards.
    """
    thread = threading.get_ident()

    def on_request(request: httpx2.Request) -> None:
        if threading.get_ident() == thread:
            _set_missing_timeout(request)

    def on_response(response: httpx2.Response) -> None:
        if threading.get_ident() == thread:
            _raise_if_rate_limited(what, response)

    hooks = hf.get_session().event_hooks
    hooks["request"].append(on_request)
    hooks["response"].append(on_response)
    try:
        yield
    finally:
        hooks["request"].remove(on_request)
        hooks["response"].remove(on_response)


def _set_missing_timeout(request: httpx2.Request) -> None:
    """The library asks for a listing or a revision with timeout=None, and so could wait forever."""
    timeouts = request.extensions.get("timeout", {})
    if timeouts.get("read") is None:
        seconds = max(hf.constants.HF_HUB_DOWNLOAD_TIMEOUT, TIMEOUT_SECONDS)
        request.extensions["timeout"] = httpx2.Timeout(seconds).as_dict()


def _raise_if_rate_limited(what: str, response: httpx2.Response) -> None:
    if response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
        raise HubRateLimitError(what, _stated_wait(response.headers)) from None


def _stated_wait(headers: httpx2.Headers) -> int:
    limit = parse_ratelimit_headers(headers)
    if limit is not None and limit.remaining == 0:
        return limit.reset_in_seconds + 1
    retry_after = headers.get("Retry-After", "")
    if retry_after.isdecimal():
        return int(retry_after) + 1
    return _UNSTATED_WAIT_SECONDS


@contextmanager
def _errors_explained(what: str) -> Iterator[None]:
    """Replace the library's errors with ones that say whose fault it is, and quote no URL."""
    try:
        yield
    except HFValidationError:
        raise NotOnHubError(f"{what} is not a valid name on Hugging Face. Correct it.") from None
    except (httpx2.HTTPError, OSError, RuntimeError) as error:  # the last is Xet's
        if getattr(error, "errno", None):
            raise  # this machine's fault, such as a full disk
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
        if not isinstance(cause, HfHubHTTPError):
            raise RunError(Code.DOWNLOAD_FAILED, f"{what}: {type(cause).__name__}.") from None
        # After a failed connection the library makes a new session, which lacks the hooks.
        _raise_if_rate_limited(what, cause.response)
        raise _explain_status(what, cause) from None


def _explain_status(what: str, error: HfHubHTTPError) -> RefereeError:
    if isinstance(error, GatedRepoError):
        return NotOnHubError(
            f"{what} is gated. Accept its terms on Hugging Face, and set HF_TOKEN to a token of"
            " that account."
        )
    status = error.response.status_code
    if status in _REFUSALS:
        return NotOnHubError(
            f"Hugging Face has no {what} that you may read (HTTP {status}). Check the name and"
            " the revision; a gated or private repository needs HF_TOKEN."
        )
    return RunError(Code.DOWNLOAD_FAILED, f"{what}: HTTP {status}.")
