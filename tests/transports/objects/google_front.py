"""Stands before gcp-storage-emulator, and adds what Google documents and the emulator lacks.

The emulator keeps the objects, and answers the JSON API and the ranges. This adds the check of a
token, pages, empty objects, and most of the XML API: generations, 416, HEAD, MD5, metadata and
multipart uploads. So for those, the tests show only that gpuio agrees with a reading of the docs.
"""

import base64
import calendar
import dataclasses
import hashlib
import json
import re
import threading
import time
import uuid
from email.utils import formatdate
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from tests.transports.objects.proxy import FaultProxy, Reply, Seen

MIN_PART_BYTES = 5 << 20


class GoogleFront(FaultProxy):
    def __init__(self, upstream):
        super().__init__(upstream)
        self.tokens, self.public = set(), set()
        self.uploads = {}
        """By ID, each unfinished upload's bucket, key, metadata and parts."""
        self.one_at_a_time = threading.Lock()
        self._metadata = {}

    def answer(self, seen):
        url = urlsplit(seen.target)
        query, is_json = dict(parse_qsl(url.query, True)), "/storage/v1/" in url.path
        bucket, _, key = (url.path.partition("/b/")[2] if is_json else url.path[1:]).partition("/")
        token = seen.headers.get("authorization", "").removeprefix("Bearer ")
        is_public = not token and seen.method in ("GET", "HEAD") and bucket in self.public
        if token not in self.tokens and not is_public:
            reason = "Invalid Credentials" if token else "Anonymous caller does not have access"
            if is_json:
                return Reply(401, {}, json.dumps({"error": {"message": reason}}).encode())
            return _failure(401 if token else 403, "AccessDenied", f"<Details>{reason}</Details>")

        with self.one_at_a_time:
            if seen.method == "GET" and "uploads" in query:
                return self._list_uploads(bucket, query)
            if not is_json and seen.method in ("GET", "HEAD"):
                return self._read(seen, bucket, key)
            if not is_json:
                return self._write(seen, bucket, unquote(key), query)
            if query.get("uploadType") == "media":
                return self.store(bucket, query["name"], seen.body)
            reply = self._forward(seen)
        is_listing = seen.method == "GET" and key == "o"
        return _page(reply, query) if is_listing and reply.status == 200 else reply

    def store(self, bucket, key, data, metadata=()):
        """Make an object. The emulator takes an empty one only as a part of a MIME body."""
        if self._ask("GET", f"/storage/v1/b/{bucket}").status != 200:
            return _failure(404, "NoSuchBucket")
        self._metadata[bucket, key] = dict(metadata)
        path = f"/upload/storage/v1/b/{bucket}/o?name={quote(key, safe='')}&uploadType="
        if data:
            return self._ask("POST", f"{path}media", data)
        body = b"--x\r\n\r\n{}\r\n--x\r\n\r\n\r\n--x--"
        return self._ask("POST", f"{path}multipart", body, "multipart/related; boundary=x")

    def _ask(self, method, target, body=b"", kind="application/octet-stream"):
        headers = {"content-type": kind, "content-length": str(len(body))}
        return self._forward(Seen(method, target, headers, body, 0))

    def _list_uploads(self, bucket, query):
        """Give pages of one upload."""
        after = query.get("key-marker", ""), query.get("upload-id-marker", "")
        rest = sorted(
            (key, upload_id)
            for upload_id, (its_bucket, key, *_) in self.uploads.items()
            if its_bucket == bucket and key.startswith(query["prefix"]) and (key, upload_id) > after
        )
        return uploads_page(rest[:1], is_truncated=len(rest) > 1)

    def _read(self, seen, bucket, key):
        found = self._ask("GET", f"/storage/v1/b/{bucket}/o/{key}")
        if found.status != 200:
            return _failure(found.status, "NoSuchKey")
        item = json.loads(found.body)
        generation = item["generation"]
        if seen.headers.get("x-goog-if-generation-match", generation) != generation:
            return _failure(412, "PreconditionFailed")
        if seen.range and seen.range[0] >= int(item["size"]):
            return _failure(416, "InvalidRange")
        reply = self._forward(dataclasses.replace(seen, method="GET"))
        updated = calendar.timegm(time.strptime(item["updated"][:19], "%Y-%m-%dT%H:%M:%S"))
        reply.headers["last-modified"] = formatdate(updated, usegmt=True)
        reply.headers["x-goog-generation"] = generation
        reply.headers |= self._metadata.get((bucket, unquote(key)), {})
        return reply

    def _write(self, seen, bucket, key, query):
        digest = hashlib.md5(seen.body).digest()
        if base64.b64decode(seen.headers.get("content-md5", base64.b64encode(digest))) != digest:
            return _failure(400, "BadDigest")
        metadata = {k: v for k, v in seen.headers.items() if k.startswith("x-goog-meta-")}
        if condition := seen.headers.get("x-goog-if-generation-match"):
            if query:
                return _failure(400, "NotImplemented")
            found = self._ask("GET", f"/storage/v1/b/{bucket}/o/{quote(key, safe='')}")
            if condition != (json.loads(found.body)["generation"] if found.status == 200 else "0"):
                return _failure(412, "PreconditionFailed")
        if "uploads" in query:
            if self._ask("GET", f"/storage/v1/b/{bucket}").status != 200:
                return _failure(404, "NoSuchBucket")
            self.uploads[upload_id := uuid.uuid4().hex] = bucket, key, metadata, {}
            return Reply(200, {}, f"<R><UploadId>{upload_id}</UploadId></R>".encode())
        if "uploadId" not in query:
            return self.store(bucket, key, seen.body, metadata)

        if not (upload := self.uploads.get(query["uploadId"])):
            return _failure(404, "NoSuchUpload")
        if seen.method == "PUT":
            etag = f'"{digest.hex()}"'
            upload[3][query["partNumber"], etag] = seen.body
            return Reply(200, {"etag": etag})
        if seen.method == "POST":
            named = re.findall(r"<PartNumber>(\d+)</PartNumber><ETag>(.*?)<", seen.body.decode())
            parts = [upload[3].get(each) for each in named]
            if None in parts or any(len(part) < MIN_PART_BYTES for part in parts[:-1]):
                return _failure(400, "InvalidPart")
            self.store(bucket, key, b"".join(parts), upload[2])
        del self.uploads[query["uploadId"]]
        done = b"<CompleteMultipartUploadResult></CompleteMultipartUploadResult>"
        return Reply(200, {}, done) if seen.method == "POST" else Reply(204)


def uploads_page(uploads, is_truncated=False):
    """Answer a request for the unfinished uploads by these pairs of a key and an ID."""
    pairs = [(quote(key), upload_id) for key, upload_id in uploads]
    text = "".join(f"<Upload><Key>{k}</Key><UploadId>{i}</UploadId></Upload>" for k, i in pairs)
    text += (
        f"<EncodingType>url</EncodingType><IsTruncated>{str(is_truncated).lower()}</IsTruncated>"
    )
    if is_truncated:
        text += f"<NextKeyMarker>{pairs[-1][0]}</NextKeyMarker>"
        text += f"<NextUploadIdMarker>{pairs[-1][1]}</NextUploadIdMarker>"
    root = "ListMultipartUploadsResult"
    return Reply(200, {}, f"<{root}>{text}</{root}>".encode())


def _failure(status, code, more=""):
    return Reply(status, {}, f"<Error><Code>{code}</Code>{more}</Error>".encode())


def _page(reply, query):
    whole, after = json.loads(reply.body), query.get("pageToken", "")
    items = {item["name"]: item for item in whole["items"]}
    rest = sorted(name for name in (*items, *whole["prefixes"]) if name > after)
    names = rest[: int(query.get("maxResults", 1000))]
    page = {"kind": whole["kind"], "items": [items[name] for name in names if name in items]}
    page["prefixes"] = [name for name in names if name not in items]
    page["nextPageToken"] = names[-1] if len(names) < len(rest) else None
    return Reply(200, {}, json.dumps({k: v for k, v in page.items() if v}).encode())
