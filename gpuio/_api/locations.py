"""Helpers for programs that are given paths or URIs, and need not know which."""

from gpuio._base.source import SourceLike, file_in, parse


def join(folder: SourceLike, name: str) -> str:
    """Return the source of a file in a folder. This does no IO.

    A URI keeps its query, and the name is escaped in it.

    Args:
        folder: A path or a URI.
        name: The file's name, or its path below the folder. It is taken literally.

    Raises:
        ValueError: The folder is not a well-formed source, or the name starts with a slash.

    Example:
        ```python
        source = gpuio.join("rdma://host:7000/run?via=tcp", "50%.bin")
        assert source == "rdma://host:7000/run/50%25.bin?via=tcp"
        ```
    """
    if name.startswith("/"):
        raise ValueError(f"a name in a folder cannot start with a slash: {name[:200]!r}")
    return str(file_in(parse(folder), name).full_text)


def masked(source: SourceLike) -> str:
    """Return a source as gpuio's own errors show it, with anything that may be secret masked.

    Args:
        source: A path or a URI.

    Raises:
        ValueError: The source is not well formed.

    Example:
        ```python
        shown = gpuio.masked("https://me:secret@host/x.npy?signature=1")
        assert shown == "https://***@host/x.npy?***"
        ```
    """
    return parse(source).text
