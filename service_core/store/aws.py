"""A connection to one S3 bucket, set up by the `AWS_*` variables and profiles as AWS's own tools are."""

import os
import re
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from typing import Any, TypeVar

from obstore import exceptions
from obstore.store import S3Store

from service_core.errors import InvalidArgument, PermissionDenied, Unavailable

T = TypeVar("T")

# A request is sent again after this much silence.
_STALL_SECONDS = 15.0
# The silence includes the time to send the request, so an upload's part gets longer.
_UPLOAD_STALL_SECONDS = 120.0
# Retries go on for this long beyond one stall.
_RETRY_SECONDS = 15.0
# botocore renews credentials at least this long before they end.
_CREDENTIALS_LAST = timedelta(minutes=10)
_PROFILE_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_DENIALS = (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError)
# obstore has no type for a refused listing, nor for a bad token, which is a 400.
_DENIED = re.compile("status code: 40[13]|<Code>(ExpiredToken|InvalidToken|TokenRefreshRequired)<")
_WRONG_REGION = re.compile("redirect without LOCATION|PermanentRedirect|AuthorizationHeaderMalformed")


class Bucket:
    def __init__(self, url: str) -> None:
        """Keys are relative to `url`, which may have a prefix after the bucket."""
        self._url = url
        self._name, _, self._prefix = url.removeprefix("s3://").partition("/")
        endpoints = map(os.environ.get, ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"))
        self._settings = _profile_settings() if _uses_profile() else {}
        if endpoint := next(filter(None, endpoints), None):
            self._settings["endpoint"] = endpoint
        self._clients: dict[tuple[float, str | None], S3Store] = {}
        self._client(_STALL_SECONDS)

    def call(self, request: Callable[[S3Store], T], *, upload: bool = False) -> T:
        """Run a request in the bucket's own region. Any fault that it does not catch becomes a `ServiceError`."""
        stall_seconds = _UPLOAD_STALL_SECONDS if upload else _STALL_SECONDS
        try:
            try:
                return request(self._client(stall_seconds))
            except exceptions.BaseError as error:
                if not _WRONG_REGION.search(str(error)) or not (region := _element("Region", error) or self._region()):
                    raise
            self._settings["region"] = region
            return request(self._client(stall_seconds))
        except (exceptions.BaseError, OSError) as error:
            if isinstance(error, _DENIALS) or _DENIED.search(str(error)):
                advice = "Check the AWS_* credentials and the bucket's policy."
                raise PermissionDenied(
                    "STORE_DENIED", f"{self._url} refused access ({_cause(error)}). {advice}"
                ) from error
            raise Unavailable("STORE_UNAVAILABLE", f"Cannot use {self._url}: {_cause(error)}") from error

    def _client(self, stall_seconds: float) -> S3Store:
        key = stall_seconds, self._settings.get("region")
        if key not in self._clients:
            try:
                self._clients[key] = S3Store(
                    self._name,
                    prefix=self._prefix or None,
                    client_options={
                        "timeout": "10m",
                        "read_timeout": timedelta(seconds=stall_seconds),
                        "allow_http": self._settings.get("endpoint", "").startswith("http://"),
                    },
                    retry_config={
                        "max_retries": _max_attempts() - 1,
                        "retry_timeout": timedelta(seconds=stall_seconds + _RETRY_SECONDS),
                        "backoff": {
                            "init_backoff": timedelta(seconds=0.1),
                            "max_backoff": timedelta(seconds=4),
                            "base": 3,
                        },
                    },
                    **self._settings,
                )
            except (exceptions.BaseError, ValueError) as error:
                raise InvalidArgument("INVALID_LOCATION", f"Cannot use {self._url}: {_cause(error)}") from error
        return self._clients[key]

    def _region(self) -> str | None:
        """S3 names a bucket's region to anybody, even as it refuses the request. obstore does not pass that on."""
        endpoint = self._settings.get("endpoint", "https://s3.amazonaws.com").rstrip("/")
        request = urllib.request.Request(f"{endpoint}/{self._name}", method="HEAD")
        with suppress(OSError):
            try:
                answer = urllib.request.urlopen(request, timeout=_STALL_SECONDS)
            except urllib.error.HTTPError as refusal:
                answer = refusal
            with answer:
                return str(answer.headers.get("x-amz-bucket-region", "")) or None
        return None


def _max_attempts() -> int:
    text = os.environ.get("AWS_MAX_ATTEMPTS") or "1000"
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"AWS_MAX_ATTEMPTS must be 1 or more, not {text!r}.")
    return int(text)


def _uses_profile() -> bool:
    """obstore reads variables, web identities and machine roles itself, but no profiles."""
    # Path.expanduser would raise for a user without a home.
    files = (os.path.expanduser(os.environ.get(name, usual)) for name, usual in _PROFILE_FILES.items())  # noqa: PTH111
    return bool(os.environ.get("AWS_PROFILE")) or any(os.access(file, os.R_OK) for file in files)


def _profile_settings() -> dict[str, Any]:
    import botocore.configprovider
    import botocore.exceptions
    import botocore.session

    def credentials() -> dict[str, Any]:
        # A new session each time, since tools that log in rewrite the files.
        if (found := botocore.session.Session().get_credentials()) is None:
            raise ValueError("neither the variables nor the profile have credentials")
        keys, expiry = found.get_frozen_credentials(), datetime.now(timezone.utc) + _CREDENTIALS_LAST
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": expiry,
        }

    try:
        session = botocore.session.Session()
        profile = session.get_scoped_config()
        endpoint = botocore.configprovider.ConfiguredEndpointProvider(session.full_config, profile, "s3").provide()
        region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
    except botocore.exceptions.BotoCoreError as error:
        raise InvalidArgument("INVALID_LOCATION", f"Cannot use the AWS profile: {error}") from error
    provider = None if os.environ.get("AWS_ACCESS_KEY_ID") else credentials
    settings = {"endpoint": endpoint, "region": region, "credential_provider": provider}
    return {name: value for name, value in settings.items() if value}


def _element(name: str, error: Exception) -> str | None:
    """Of S3's XML answer, which obstore quotes in its message."""
    found = re.search(f"<{name}>([^<]+)</{name}>", str(error))
    return found[1] if found else None


def _cause(error: Exception) -> str:
    if code := _element("Code", error):
        return f"{code}: {_element('Message', error) or 'no details'}"
    return str(error).partition("\n")[0]
