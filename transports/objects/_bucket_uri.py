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
    """A subclass adds its vendor's rules for names."""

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
