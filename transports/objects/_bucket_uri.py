"""Checks and takes apart the sources of s3://, gs:// and az://.

A source's host is the bucket, and its path without the first slash is the key, with nothing tidied.
"""

import os
import re
from typing import ClassVar

from gpuio.transports import Capability, Source
from gpuio.transports.objects._scheme import Scheme

MAX_KEY_LENGTH = 1024


class BucketScheme(Scheme):
    """Objects in Amazon S3 or a compatible store, Google Cloud Storage, and Azure Blob Storage.

    The sources are `s3://bucket/key`, `gs://bucket/key` and `az://container/blob`. Each scheme
    needs the extra of its name. They have run against emulators and compatible servers, and not
    against a real cloud.

    # Credentials

    Without settings, each vendor's library finds the credentials and the endpoint.

    - `s3://` uses botocore's chain of variables, profiles, SSO and roles, with `AWS_ENDPOINT_URL`,
      `AWS_REGION` and `AWS_CA_BUNDLE`. A bucket in another region is found.
    - `gs://` uses the Application Default Credentials. `STORAGE_EMULATOR_HOST` names an emulator,
      which is sent none.
    - `az://` uses `AZURE_STORAGE_CONNECTION_STRING`, `AZURE_STORAGE_KEY` or
      `AZURE_STORAGE_SAS_TOKEN`, and else `DefaultAzureCredential`. The account is
      `AZURE_STORAGE_ACCOUNT`, or is at `AZURE_STORAGE_SERVICE_ENDPOINT`. A secret in these
      variables is used only for the account that they name.

    Credentials are renewed in the background before they expire, and are looked for anew if the
    store refuses them as expired. A forked child gets its own. The vendor's library is imported on
    another thread at the first request, which can hold the event loop for some tens of
    milliseconds.

    The context's option `stores` maps a scheme, such as `"s3://"`, or one bucket to
    [settings][store-settings]. A bucket's settings replace its scheme's, and are not merged with
    them. `gpuio.open` takes them as `store=`. The commands and the C API take JSON, as in
    `GPUIO_STORES='{"s3://open-data": {"anonymous": true}}'`.

    A `repr` or a pickle of settings has no key, token or credential object. So an array in a
    spawned worker keeps its endpoint, profile and key file, but takes any secret from the vendor's
    chain. A forked worker keeps everything.

    # Keys and folders

    A key is the rest of the URI after the bucket's slash, of up to 1,024 bytes, or characters on
    Azure. Write `%` as `%25` and `?` as `%3F`. Nothing else needs an escape. `//` and `..` are sent
    as they are, though a server may refuse or tidy them, and `az://` refuses `.` and `..`. A
    listing leaves out a name that is empty, `.` or `..`.

    A folder exists while some key starts with its name and a slash, so `model` does not include
    `model-hf/`. If an object has a folder's name, the name means the object, and `name/` the
    folder. A name that no object has costs one more request, to tell a folder from a missing
    object.

    - `write` and `save` need no folder. Given a folder's name without its slash, they make an
      object of that name.
    - `mkdir` makes an empty *marker* object, which keeps an empty folder in being. That is `name/`,
      or on Azure `name` with the metadata `hdi_isfolder`. It never makes a bucket.
    - `rmdir` removes the marker of an empty folder. A folder without one vanishes with its last
      key, and is then `ENOENT`.
    - `stat` and `scandir` give times in whole seconds, and 0 for a folder.
    - `remove` removes one object, after a `stat`.
    - `rename`, `map`, a write at an offset, and the modes `"r+"` and `"w+"` raise `OSError` with
      `ENOTSUP`, and change nothing.

    # Writes

    `write` without an offset, `save`, and a handle in the mode `"w"` replace an object. It appears
    whole or not at all, is durable once the call returns, and keeps none of the old one's metadata.
    Up to 8 MiB take one request. More goes in parallel parts of 8 MiB, or larger ones if the
    store's number of parts demands it. An object that is too large is `EFBIG`.

    | | S3 | Google | Azure |
    |---|---|---|---|
    | Most parts | 10,000 | 10,000 | 50,000 |
    | Largest object | 48.8 TiB | 5 TiB | 190.7 TiB |
    | The same, by a handle | 7.8 TiB | 5 TiB | 38.5 TiB |
    | Checksum that the store verifies | CRC-32 on AWS, else MD5 | MD5 | MD5 |
    | Of two programs that write one key in parts | The last wins | The last wins | The first wins |

    - A write that fails or is stopped is aborted. A cancel or a deadline takes up to a second
      longer for that. During the last request it takes up to 2.5 s, and the object may have been
      replaced.
    - S3 and Google charge for the parts that a killed process or a failed abort leaves, so give the
      bucket a lifecycle rule that aborts incomplete uploads. On S3 the identity needs
      `s3:AbortMultipartUpload`.
    - Azure has no abort. It drops the invisible blocks when the blob is next replaced, or after a
      week. The program that loses a race there gets `ESTALE`. One context's `write` and `save`
      calls to a key take turns, so all succeed, but a handle counts as another program.
    - Each part is a copy in host memory. In each class, up to 512 MiB are on their way to a bucket,
      or 16 larger parts up to 4 GiB. An upload also holds its parts that are not yet full.
    - A handle may write in any order, leave holes, and overwrite its first 8 MiB. Overwriting
      another full part, reading back, or leaving more than four parts and 1 GiB partly written is
      `ENOTSUP`. A part that fails later fails the next write, or the close.
    - `write_many` with a list of sources creates the missing objects, and raises `ENOTSUP` for one
      that exists or appears meanwhile. Google cannot check that at the end of an upload of over 8
      MiB, and nor can a store without S3's conditional writes. There gpuio checks just before, and
      an object that appears in between is replaced, as by `write`.
    - Joining the parts may take the store minutes. It gets 10 s for each GB, up to ten minutes,
      before its silence counts as a stall.
    - Each object gets a random token as the metadata `gpuio-upload`, or `gpuio_upload` on Azure. If
      the last request seems to fail, gpuio reads that back to learn the outcome. Where it cannot,
      the error has a note that says so.

    Google serves a public object from a cache, by default for an hour after it was replaced, and a
    reader cannot prevent that. gpuio writes `Cache-Control: no-cache`, so its objects are current.
    """

    capabilities = frozenset(
        {Capability.LIST, Capability.SCAN, Capability.REMOVE, Capability.FOLDERS}
    )
    bucket_name: ClassVar[str]
    """The pattern of every name that the store has ever allowed. None can change the meaning of a
    URL."""

    def check(self, source: Source) -> None:
        scheme = source.scheme
        if not re.fullmatch(self.bucket_name, source.host):
            # The message must not repeat the source, which may have a password in it.
            raise ValueError(
                f"{scheme}:// takes a bucket's name and then a key, as in {scheme}://bucket/a/b. "
                "An endpoint and credentials go in the context's option `stores`"
            )
        try:
            length = self.key_length(key_of(source).encode().decode())
        except UnicodeError:
            raise ValueError(
                f"{source.text!r}: a key must be valid UTF-8. Write a percent sign as %25"
            ) from None
        if length > MAX_KEY_LENGTH:
            raise ValueError(f"{source.text}: a key's length is at most {MAX_KEY_LENGTH}")

    def locate(self, source: Source) -> str:
        return f"{source.scheme}://{source.host}"

    def key_length(self, key: str) -> int:
        """Return the length of a key, in the unit of the store's limit."""
        return len(key.encode())


class S3Scheme(BucketScheme):
    upload_protocol = "S3Protocol"
    bucket_name = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,254}"


class GoogleScheme(BucketScheme):
    upload_protocol = "GoogleProtocol"
    bucket_name = r"[a-z0-9][a-z0-9_.-]{0,221}"

    def check(self, source: Source) -> None:
        super().check(source)
        key = key_of(source)
        if key in (".", "..") or "\n" in key or "\r" in key:
            raise ValueError(f'{source.text!r}: Google has no key "." or "..", or with a line end')


class AzureScheme(BucketScheme):
    upload_protocol = "AzureProtocol"
    bucket_name = r"\$?[a-z0-9][a-z0-9-]{0,62}"

    def check(self, source: Source) -> None:
        super().check(source)
        # A server may resolve such a part, and so reach another blob or another container.
        if {".", ".."} & set(re.split(r"[/\\]", key_of(source))):
            raise ValueError(f'{source.text}: no part of a blob\'s name can be "." or ".."')

    def key_length(self, key: str) -> int:
        return len(key)


def key_of(source: Source) -> str:
    """Return a source's key. It is empty for the bucket itself."""
    return os.fsencode(source.path[1:]).decode(errors="surrogateescape")


def names_folder(source: Source) -> bool:
    """Return whether a source can only be a folder, by its spelling."""
    return not source.path or source.path.endswith("/")
