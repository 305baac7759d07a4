"""Who may use the public port and the admin port."""

import hashlib
import hmac
import logging

from starlette.requests import Request

from specdecode_control import tokens
from specdecode_runtime.server.errors import ApiError
from specdecode_runtime.server.settings import SignedAccess

_log = logging.getLogger(__name__)


def check_key(request: Request, key: str | None) -> None:
    if key is None:
        return
    # Digests have one length, so the comparison does not even reveal the key's.
    given = hashlib.sha256(_bearer(request).encode("latin-1")).digest()
    if not hmac.compare_digest(given, hashlib.sha256(key.encode()).digest()):
        problem = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
        raise ApiError(401, problem, code="invalid_api_key")


def check_admin(request: Request, access: SignedAccess | str | None) -> None:
    if isinstance(access, SignedAccess):
        _check_signature(request, access)
    elif access is not None:
        check_key(request, access)
    elif _is_from_browser(request):
        raise ApiError(403, "without a key, the admin port does not answer web pages")


def _check_signature(request: Request, access: SignedAccess) -> None:
    try:
        public_key = access.public_key_file.read_text()  # Each time, so that it can be rotated.
    except (OSError, ValueError) as error:
        _log.error("cannot read the admin public key: %s", error)
        raise ApiError(503, "the admin public key cannot be read") from None
    try:
        tokens.verify(_bearer(request), public_key, access.audience)
    except PermissionError as error:
        raise ApiError(401, str(error)) from None


def _is_from_browser(request: Request) -> bool:
    """A page can reach loopback directly, or through a DNS name of its own that points there."""
    marked = "origin" in request.headers or "sec-fetch-site" in request.headers
    host = request.headers.get("host", "localhost").partition(":")[0]
    return marked or host not in ("127.0.0.1", "localhost")


def _bearer(request: Request) -> str:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    return credentials.strip() if scheme.lower() == "bearer" else ""
