"""Object storage and the web, over HTTP.

One transport class serves every scheme, through a *store*, which knows only its vendor's protocol.
To add a scheme, subclass `Scheme` in a small module and `ObjectStore` in another, name both in
`_transport.STORES`, and give the scheme to `ObjectTransport` in `registry.BUILT_IN`.

Files
-----
    _transport      `ObjectTransport`, which passes each call to its scheme's store
    _scheme         `Scheme`, the part of a store that is needed within the application's call
    _store          `ObjectStore`, the protocol that a store implements
    _web            the store of http:// and https://
    _web_uri        checks its sources
    _bucket_store   what s3://, gs:// and az:// share: keys, folders and listings
    _bucket_uri     checks their sources
    _s3, _google, _azure                            each vendor's protocol
    _s3_session, _google_session, _azure_session    what each vendor's library is asked for
    _credentials    gets credentials on another thread, and renews them
    _listing        parses the pages of a listing, and sorts a folder's entries
    _hub            the store of hf://
    _hub_uri        parses its URIs
    _hub_settings   asks huggingface_hub for the endpoint, the token and the offline mode
    _hub_cache      looks into that library's cache
    _hub_errors     the error for a refusal by the Hub
    _local_copy     opens an object's copy on the disk, through the context
    _messages       `HttpRequest` and `HttpResponse`
    _urls           a URL's origin, and its target in a request
    _versions       which version of an object a response is of
    _reader         the `File` that reads one version of an object
    _writer         the `File` that builds a replacement, and its slices
    _write_order    keeps one upload's writes close to the order in which they were made
    _upload         sends one object's parts, and commits or aborts them
    _upload_protocols   each vendor's requests for that
    _upload_call    how far a request of an upload has got, and so what it may have done
    _unfinished_uploads aborts the uploads that a killed process has left
    _parts          the memory of parts, the copies into it, and the limit on it
    _part_layout    where an object is cut into parts
    _call           `StoreCall`, through which a store sends its requests
    _attempts       retries, backoff and redirects
    _errors         the error for a status, or for a failure of libcurl
    _client         the thread on which calls run, and the lanes of each origin
    _lanes          the kinds of traffic, and the engine's jobs as futures
    _tuner          chooses a lane's number of connections and the size of its ranges
    _environment    proxies and certificate authorities
    _libcurl        finds the library
    _http, csrc/    the engine, which moves the bytes on native threads

This package may import `gpuio.transports`, its `engine` and `gpuio.device`, and no other transport.
"""

from gpuio.transports.objects._transport import ObjectTransport

__all__ = ["ObjectTransport"]
