import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

COMMAND = Path(sys.executable).with_name("specdecode-operator")
RUN = ("run", "--cpu-image=a", "--cuda-image=b", "--namespace=c", "--lease=d", "--identity=e")


def run(*arguments):
    return subprocess.run([COMMAND, *arguments], capture_output=True, text=True, check=False)


def undescribed(schema, path):
    for name, field in schema.get("items", schema).get("properties", {}).items():
        if not field.get("description"):
            yield f"{path}.{name}"
        yield from undescribed(field, f"{path}.{name}")


def test_kubectl_explain_has_text_for_every_field():
    (version,) = yaml.safe_load(run("crd").stdout)["spec"]["versions"]
    assert list(undescribed(version["schema"]["openAPIV3Schema"], "sdd")) == []


@pytest.mark.parametrize(("content", "cause"), [(None, "No such file"), ("text", "Ed25519")])
def test_a_bad_signing_key_is_named(tmp_path, monkeypatch, content, cause):
    monkeypatch.setenv("COLUMNS", "300")
    key = tmp_path / "key.pem"
    if content:
        key.write_text(content)
    result = run(*RUN, f"--signing-key={key}")
    assert result.returncode == 2
    assert cause in result.stderr


def test_a_bad_tls_secret_is_named(tmp_path):
    key = tmp_path / "key.pem"
    form = Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()
    key.write_bytes(Ed25519PrivateKey.generate().private_bytes(*form))
    result = run(*RUN, f"--signing-key={key}", f"--metrics-api-tls={tmp_path}")
    assert result.returncode == 2
    assert "tls.crt" in result.stderr
