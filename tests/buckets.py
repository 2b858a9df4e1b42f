"""Emulators of S3, GCS and Azure on loopback. `bucket` is the URL of a new, empty bucket on each in turn."""

import base64
import http.server
import json
import os
import secrets
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import pytest

_TOOLS = Path(__file__).parents[1] / ".tools/azurite/node_modules/.bin"
AZURE_KEY = base64.b64encode(b"a key for the tests").decode()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def azure_connection(port, key=AZURE_KEY):
    return f"AccountName=tests;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/tests"


@pytest.fixture(scope="session")
def moto():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture(scope="session")
def azurite():
    if not (program := shutil.which("azurite-blob", path=f"{_TOOLS}{os.pathsep}{os.environ['PATH']}")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Azurite is not installed; .ci/run shows how")
    port = _free_port()
    flags = ["--inMemoryPersistence", "--skipApiVersionCheck", "--disableTelemetry", "--silent"]
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), *flags]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"tests:{AZURE_KEY}"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("listens on" in line for line in process.stdout)
            yield port
        finally:
            process.kill()


@pytest.fixture(scope="session")
def gcs_emulator(tmp_path_factory):
    """Its address, and a service account whose tokens come from loopback too."""
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa
    from gcp_storage_emulator.server import create_server

    class Tokens(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"access_token": "test", "expires_in": 3600}')

        def log_message(self, *_):
            pass

    port, account = _free_port(), tmp_path_factory.mktemp("gcs") / "account.json"
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    key = rsa.generate_private_key(65537, 2048).private_bytes(*pem).decode()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Tokens) as tokens:
        threading.Thread(target=tokens.serve_forever, daemon=True).start()
        fields = {"type": "service_account", "project_id": "tests", "client_email": "a@tests.example"}
        account.write_text(
            json.dumps(fields | {"private_key": key, "token_uri": f"http://127.0.0.1:{tokens.server_port}"})
        )
        server = create_server("127.0.0.1", port, in_memory=True)
        server.start()
        yield f"http://127.0.0.1:{port}", account
        server.stop()
        tokens.shutdown()


@pytest.fixture
def s3_bucket(moto, monkeypatch):
    import boto3

    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}
    for name, value in {"S3_ENDPOINT_URL": moto, "NO_PROXY": "127.0.0.1", **keys}.items():
        monkeypatch.setenv(name, value)
    boto3.client("s3", endpoint_url=moto).create_bucket(Bucket=(name := f"b{secrets.token_hex(6)}"))
    return f"s3://{name}"


@pytest.fixture
def gs_bucket(gcs_emulator, monkeypatch):
    from google.cloud.storage import Client

    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs_emulator[0])
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(gcs_emulator[1]))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return f"gs://{Client(project='tests').create_bucket(f'b{secrets.token_hex(6)}').name}"


@pytest.fixture
def azure_bucket(azurite, monkeypatch):
    from azure.storage.blob import ContainerClient

    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azure_connection(azurite))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    ContainerClient.from_connection_string(
        azure_connection(azurite), name := f"b{secrets.token_hex(6)}"
    ).create_container()
    return f"azure://{name}"


@pytest.fixture(params=["s3", "gs", "azure"])
def bucket(request):
    return request.getfixturevalue(f"{request.param}_bucket")
