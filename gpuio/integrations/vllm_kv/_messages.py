"""What the scheduler and the workers send each other. vLLM pickles these between processes."""

import dataclasses
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingConnectorMetadata,
    OffloadingWorkerMetadata,
)
from vllm.v1.kv_offload.base import LoadStoreSpec


@dataclasses.dataclass
class BlockKeys(LoadStoreSpec):
    """The store's key for each block of a load or a store."""

    keys: list[bytes]


@dataclasses.dataclass
class SchedulerMessage(OffloadingConnectorMetadata):
    lookups: dict[int, list[bytes]] = dataclasses.field(default_factory=dict)
    """The keys of each new lookup, by its id. A worker holds those that it has."""
    ended_lookups: list[int] = dataclasses.field(default_factory=list)
    """The lookups whose blocks the workers may release."""
    used_prefixes: list[list[bytes]] = dataclasses.field(default_factory=list)
    """The keys of each prefix that a finished request has used, in order."""


@dataclasses.dataclass
class WorkerMessage(OffloadingWorkerMetadata):
    answers: list[tuple[int, bytes]] = dataclasses.field(default_factory=list)
    """For each worker's answer, the lookup's id and a byte for each key, which is 1 for a hit."""

    def aggregate(self, other: Any) -> "WorkerMessage":
        jobs = fields_of(super().aggregate(other))
        return WorkerMessage(**jobs, answers=self.answers + other.answers)


def fields_of(message: Any) -> dict[str, Any]:
    """Return the fields of one of vLLM's messages, without copying them."""
    return {field.name: getattr(message, field.name) for field in dataclasses.fields(message)}
