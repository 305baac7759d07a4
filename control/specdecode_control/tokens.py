"""Short-lived admin tokens. The operator holds the Ed25519 key; pods hold only its public half."""

import time

import jwt

_ALGORITHM = "EdDSA"
_LIFETIME_SECONDS = 60
_CLOCK_SKEW_SECONDS = 30


def sign(private_key_pem: str, audience: str) -> str:
    """`audience` names one resource, so a pod cannot replay the token against another's pods."""
    claims = {"aud": audience, "exp": int(time.time()) + _LIFETIME_SECONDS}
    return jwt.encode(claims, private_key_pem, _ALGORITHM)


def verify(token: str, public_key_pem: str, audience: str) -> None:
    """Raises a PermissionError that says what is wrong with the token."""
    try:
        jwt.decode(
            token,
            public_key_pem,
            [_ALGORITHM],
            options={"require": ["aud", "exp"]},
            audience=audience,
            leeway=_CLOCK_SKEW_SECONDS,
        )
    except jwt.PyJWTError as error:
        raise PermissionError(f"the admin token was refused: {error}") from None
