import time

import jwt
import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from specdecode_control.tokens import sign, verify


def key_pair():
    key = Ed25519PrivateKey.generate()
    private = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    public = key.public_key().public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo)
    return private.decode(), public.decode()


PRIVATE, PUBLIC = key_pair()


def test_a_token_opens_only_its_own_resource():
    token = sign(PRIVATE, "team/a")
    verify(token, PUBLIC, "team/a")
    with pytest.raises(PermissionError, match="Audience"):
        verify(token, PUBLIC, "team/b")


@pytest.mark.parametrize(
    "token",
    [
        sign(key_pair()[0], "team/a"),
        jwt.encode({"aud": "team/a", "exp": int(time.time()) - 100}, PRIVATE, "EdDSA"),
        jwt.encode({"aud": "team/a"}, PRIVATE, "EdDSA"),
        jwt.encode({"aud": "team/a", "exp": 2**40}, None, "none"),
        "",
    ],
    ids=["another key", "expired", "endless", "unsigned", "empty"],
)
def test_other_tokens_are_refused(token):
    with pytest.raises(PermissionError):
        verify(token, PUBLIC, "team/a")
