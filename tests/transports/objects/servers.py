"""The real servers of the three stores, on loopback. `make test-objects` installs the programs.

Each has `url`, `settings` for gpuio, and methods that go round gpuio: by the vendor's own client,
or for Google by plain requests.
"""

import base64
import dataclasses
import errno
import json
import os
import shutil
import subprocess
import time
import urllib.request
import uuid
from pathlib import Path
from urllib.parse import quote, urlsplit

import pytest

import gpuio
from tests.transports.objects.google_front import GoogleFront
from tests.transports.objects.nginx import free_port

START_S = 60


def find_program(name):
    """Look in the folders that GPUIO_TEST_SERVERS lists, and then on the PATH."""
    folders = os.environ.get("GPUIO_TEST_SERVERS")
    if found := (folders and shutil.which(name, path=folders)) or shutil.which(name):
        return found
    # Where the servers were meant to be installed, a missing one must not pass unnoticed.
    (pytest.fail if folders else pytest.skip)(f"needs {name}, which `make test-objects` installs")


def fetch(url, method="GET", data=None, headers=()):
    request = urllib.request.Request(url, data, dict(headers), method=method)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return response.read()


async def content(ctx, uri):
    await ctx.read(uri, out := bytearray((await ctx.stat(uri)).size))
    return bytes(out)


async def errno_of(request):
    with pytest.raises(OSError) as caught:
        await request
    return errno.errorcode[caught.value.errno]


class StoreServer:
    scheme = url = None

    def _start(self, folder, command, ready_url, variables=()):
        log = Path(folder, "log")
        environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **dict(variables)}
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command, stdout=output, stderr=output, cwd=folder, env=environment
            )
        deadline = time.monotonic() + START_S
        while not self._answers(ready_url):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                pytest.fail(f"{command[0]} did not start: {log.read_text()}")
            time.sleep(0.05)

    def _answers(self, url):
        try:
            fetch(url)
        except urllib.error.HTTPError as error:
            return error.code < 500
        except OSError as error:
            return "CERTIFICATE" in str(error)
        return True

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


class Minio(StoreServer):
    scheme = "s3"
    ACCESS_KEY, SECRET_KEY = "AKIAMADEUPFORTESTS00", "made-up-secret-of-the-tests"

    def __init__(self, folder, region="us-east-1"):
        pytest.importorskip("botocore")
        import botocore.config
        import botocore.session

        self.url = f"http://127.0.0.1:{free_port()}"
        variables = {
            "MINIO_ROOT_USER": self.ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": self.SECRET_KEY,
            "MINIO_SITE_REGION": region,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        }
        command = [find_program("minio"), "server", "--address", urlsplit(self.url).netloc, "data"]
        self._start(folder, command, f"{self.url}/minio/health/cluster", variables)
        self.client = botocore.session.Session().create_client(
            "s3",
            region,
            endpoint_url=self.url,
            aws_access_key_id=self.ACCESS_KEY,
            aws_secret_access_key=self.SECRET_KEY,
            config=botocore.config.Config(proxies={}),
        )

    def settings(self, url=None):
        keys = {"access_key": self.ACCESS_KEY, "secret_key": self.SECRET_KEY}
        return gpuio.S3Settings(endpoint=url or self.url, **keys)

    def make_bucket(self, bucket):
        self.client.create_bucket(Bucket=bucket)

    def make_public(self, bucket):
        rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
        rule["Resource"] = [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"]
        policy = {"Version": "2012-10-17", "Statement": [rule]}
        self.client.put_bucket_policy(Bucket=bucket, Policy=json.dumps(policy))

    def put(self, bucket, key, data):
        self.client.put_object(Bucket=bucket, Key=key, Body=data)

    def get(self, bucket, key):
        return self.client.get_object(Bucket=bucket, Key=key)["Body"].read()

    def keys(self, bucket):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket)
        return [item["Key"] for page in pages for item in page.get("Contents", ())]


class Azurite(StoreServer):
    """With `tls`, the files of a certificate and its key, it takes bearer tokens too."""

    scheme = "az"
    ACCOUNT, KEY = "madeup", base64.b64encode(b"made-up-account-key-of-the-tests").decode()

    def __init__(self, folder, tls=None):
        from azure.storage.blob import BlobServiceClient

        port = free_port()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{port}"
        command = [find_program("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", str(port)]
        command += ["--silent", "--disableTelemetry", "--inMemoryPersistence"]
        command += ["--skipApiVersionCheck"]  # Azure's client is newer than Azurite.
        command += ["--oauth", "basic", "--cert", tls[0], "--key", tls[1]] if tls else []
        self._start(folder, command, self.url, {"AZURITE_ACCOUNTS": f"{self.ACCOUNT}:{self.KEY}"})
        self.client = BlobServiceClient(
            f"{self.url}/{self.ACCOUNT}",
            {"account_name": self.ACCOUNT, "account_key": self.KEY},
            use_env_settings=False,
            connection_verify=str(tls[0]) if tls else True,
        )

    def settings(self, url=None):
        endpoint = f"{url or self.url}/{self.ACCOUNT}"
        return gpuio.AzureSettings(endpoint=endpoint, account=self.ACCOUNT, account_key=self.KEY)

    def make_bucket(self, bucket):
        self.client.create_container(bucket)

    def make_public(self, bucket):
        self.client.get_container_client(bucket).set_container_access_policy({}, "container")

    def put(self, bucket, key, data):
        self.client.get_blob_client(bucket, key).upload_blob(data, overwrite=True)

    def get(self, bucket, key):
        return self.client.get_blob_client(bucket, key).download_blob().readall()

    def keys(self, bucket):
        return list(self.client.get_container_client(bucket).list_blob_names())


class GoogleEmulator(StoreServer):
    """gcp-storage-emulator, behind a `GoogleFront`."""

    scheme = "gs"
    TOKEN = "ya29.made-up-token-of-the-tests"

    def __init__(self, folder):
        port = free_port()
        self.bare_url = f"http://127.0.0.1:{port}"
        command = [find_program("gcp-storage-emulator"), "start", "-H", "127.0.0.1", "-q", "-M"]
        self._start(folder, [*command, "--port", str(port)], self.bare_url)
        self.front = GoogleFront(self.bare_url)
        self.front.tokens.add(self.TOKEN)
        self.url = self.front.url

    def __exit__(self, *_):
        self.front.__exit__()
        super().__exit__()

    def settings(self, url=None):
        from google.oauth2.credentials import Credentials

        return gpuio.GoogleSettings(endpoint=url or self.url, credentials=Credentials(self.TOKEN))

    def make_bucket(self, bucket):
        self._ask("/storage/v1/b", "POST", json.dumps({"name": bucket}).encode(), "json")

    def make_public(self, bucket):
        self.front.public.add(bucket)

    def put(self, bucket, key, data):
        with self.front.one_at_a_time:
            assert self.front.store(bucket, key, data).status == 200

    def get(self, bucket, key):
        return self._ask(f"/download/storage/v1/b/{bucket}/o/{quote(key, safe='')}?alt=media")

    def keys(self, bucket):
        return [
            item["name"] for item in json.loads(self._ask(f"/storage/v1/b/{bucket}/o"))["items"]
        ]

    def _ask(self, path, method="GET", data=None, kind="octet-stream"):
        with self.front.one_at_a_time:
            return fetch(
                self.bare_url + path, method, data, {"Content-Type": f"application/{kind}"}
            )


class Bucket:
    """A new bucket on a server. `options` are those of a context that reaches it."""

    def __init__(self, server):
        self.server, self.scheme, self.name = server, server.scheme, f"b{uuid.uuid4().hex[:12]}"
        server.make_bucket(self.name)
        self.options = self.options_with()

    def options_with(self, url=None, **changes):
        """Return a context's options, for another address of the server or other settings."""
        settings = dataclasses.replace(self.server.settings(url), **changes)
        return {"stores": {f"{self.scheme}://": settings}}

    def behind(self, proxy):
        """Put a `FaultProxy` before the server, and return the options that go through it."""
        proxy.upstream = self.server.url
        return self.options_with(proxy.url)

    def uri(self, key=""):
        return f"{self.scheme}://{self.name}/{quote(key)}"

    def put(self, key, data=b""):
        self.server.put(self.name, key, bytes(data))
        return self.uri(key)

    def get(self, key):
        return self.server.get(self.name, key)

    def keys(self):
        return sorted(self.server.keys(self.name))
