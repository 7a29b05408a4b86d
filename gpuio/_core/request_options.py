"""The keywords that requests take. `Operation` checks their values."""

from typing import TypedDict

from gpuio._base.priority import Priority


class PipelineOptions(TypedDict, total=False):
    """The keywords that a pipeline gives to all of its requests."""

    priority: Priority | str
    timeout: float | None
    deadline: float | None
    user_data: object


class RequestOptions(PipelineOptions, total=False):
    """The keywords that every request takes."""

    wait: bool


class TransferOptions(RequestOptions, total=False):
    """The keywords that every request with a buffer takes."""

    after: object
