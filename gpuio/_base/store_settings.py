"""How a context reaches the buckets of each object store: the values of its option `stores`."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol, Self, TypeAlias, runtime_checkable

from gpuio._base.source import Source

_SCOPE = re.compile(r"(s3|gs|az)://(?:([\w$.-]+)/?)?", re.ASCII)
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[\d:a-fA-F.]+\])(:\d{1,5})?(/[\w.~%/-]*)?", re.ASCII)
_CONNECTION_ADDRESS = re.compile(
    r"(?:^|;)((?:DefaultEndpointsProtocol|AccountName|EndpointSuffix|BlobEndpoint"
    r"|UseDevelopmentStorage)=[\w.~%:/\[\]-]+)(?=[;?]|$)",
    re.ASCII | re.IGNORECASE,
)
"""The fields of a connection string that say where it leads. Anything else may be a secret."""


@runtime_checkable
class GoogleCredentials(Protocol):
    """Stands for `google.auth.credentials.Credentials`, which need not be installed."""

    def before_request(self, *args: Any, **kwargs: Any) -> object: ...


@runtime_checkable
class AzureCredential(Protocol):
    """Stands for `azure.core.credentials.TokenCredential`, which need not be installed."""

    def get_token(self, *args: Any, **kwargs: Any) -> object: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class CommonSettings:
    """What the settings of every store have. A field that `repr` hides is a secret."""

    _identities: ClassVar[tuple[str, ...]]
    """The fields that say who makes the requests. At most one may be given."""

    anonymous: bool = False
    """Whether to send no credentials, as for a public bucket."""
    endpoint: str | None = None
    """The URL of the service, in place of the vendor's own."""

    def __post_init__(self) -> None:
        # No message may repeat a value, since even one in the wrong field may be a secret.
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, os.PathLike):
                object.__setattr__(self, field.name, value := os.fsdecode(value))
            if not isinstance(value, _checked_type(field.type)):
                raise TypeError(f"{field.name} cannot be of the type {type(value).__name__}")
            if isinstance(value, str):  # A value from a file may have kept its line's end.
                object.__setattr__(self, field.name, value := value.strip())
                if not value or not value.isprintable():
                    raise ValueError(f"{field.name} is blank, or holds a control character")
        if self.endpoint:
            object.__setattr__(self, "endpoint", checked_endpoint(self.endpoint, "endpoint"))
        given = [name for name in ("anonymous", *self._identities) if getattr(self, name)]
        if len(given) > 1:
            raise ValueError(f"give {given[0]} or {given[1]}, but not both")

    def __getstate__(self) -> dict[str, object]:
        """Leave the secrets out of a pickle. The vendor's usual chain then takes their place."""
        fields = dataclasses.fields(self)
        return {field.name: getattr(self, field.name) if field.repr else None for field in fields}

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self


@dataclasses.dataclass(frozen=True, kw_only=True)
class S3Settings(CommonSettings):
    """How to reach Amazon S3, or a store that is compatible with it, for `Context(stores=...)`.

    Whatever is left out comes from botocore's usual chain. Neither `repr` nor a pickle has a key
    or a token.

    Example:
        ```python
        minio = gpuio.S3Settings(endpoint="http://localhost:9000", profile="lab")
        ctx = gpuio.Context(stores={"s3://": minio})
        ```
    """

    _identities = ("profile", "access_key")

    region: str | None = None
    """The region to try first. A bucket that is in another is still found."""
    profile: str | None = None
    """A profile in AWS's configuration files."""
    access_key: str | None = dataclasses.field(default=None, repr=False)
    """The ID of an access key. It needs `secret_key`."""
    secret_key: str | None = dataclasses.field(default=None, repr=False)
    """The secret that belongs to `access_key`."""
    session_token: str | None = dataclasses.field(default=None, repr=False)
    """The token of a temporary key."""
    path_style: bool | None = None
    """Whether the bucket goes in the URL's path, and not in its host. By default it does so only
    for an endpoint other than Amazon's."""
    requester_pays: bool = False
    """Whether to accept the charges of a Requester Pays bucket."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.access_key) != bool(self.secret_key):
            raise ValueError("access_key and secret_key must be given together")
        if self.session_token and not self.access_key:
            raise ValueError("session_token needs access_key and secret_key")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GoogleSettings(CommonSettings):
    """How to reach Google Cloud Storage, for `Context(stores=...)`.

    By default it uses the Application Default Credentials. Neither `repr` nor a pickle has
    `credentials`.

    Example:
        ```python
        ctx = gpuio.Context(stores={"gs://open-data": gpuio.GoogleSettings(anonymous=True)})
        ```
    """

    _identities = ("service_account_file", "credentials")

    service_account_file: str | os.PathLike[str] | None = None
    """The path of a service account's JSON key."""
    credentials: GoogleCredentials | None = dataclasses.field(default=None, repr=False)
    """A `google.auth.credentials.Credentials`."""
    billing_project: str | None = None
    """The project that pays for the requests to a Requester Pays bucket."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # A `repr` and a pickle would show a key that was given in place of its path.
        if '"private_key"' in str(self.service_account_file):
            raise ValueError("service_account_file is the path of a key, and not the key itself")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AzureSettings(CommonSettings):
    """How to reach Azure Blob Storage, for `Context(stores=...)`.

    Whatever is left out comes from the variables of Azure's command line, and then from
    `DefaultAzureCredential`. Neither `repr` nor a pickle has a key, a token or `credential`.

    Example:
        ```python
        ctx = gpuio.Context(stores={"az://": gpuio.AzureSettings(account="research")})
        ```
    """

    _identities = ("connection_string", "account_key", "sas_token", "credential")

    account: str | None = None
    """The name of the storage account."""
    account_key: str | None = dataclasses.field(default=None, repr=False)
    """One of the account's shared keys."""
    sas_token: str | None = dataclasses.field(default=None, repr=False)
    """A shared access signature, as the query of a URL."""
    connection_string: str | None = dataclasses.field(default=None, repr=False)
    """It names the account and the endpoint too."""
    credential: AzureCredential | None = dataclasses.field(default=None, repr=False)
    """An `azure.core.credentials.TokenCredential`, such as those of azure-identity."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.connection_string and (self.account or self.endpoint):
            raise ValueError("connection_string names the account and the endpoint by itself")

    def __getstate__(self) -> dict[str, object]:
        state = super().__getstate__()
        if self.connection_string:  # With None, the copy would go to the variables' account.
            address = _CONNECTION_ADDRESS.findall(self.connection_string)
            state["connection_string"] = ";".join(address) or "malformed"
        return state


StoreSettings: TypeAlias = S3Settings | GoogleSettings | AzureSettings

SETTINGS_OF_SCHEME: dict[str, type[StoreSettings]] = {
    "s3": S3Settings,
    "gs": GoogleSettings,
    "az": AzureSettings,
}


def checked_stores(given: object) -> dict[str, StoreSettings]:
    """Return the option `stores`, from a mapping or from the JSON of its variable."""
    is_json = isinstance(given, str)
    given = _from_json(given) if isinstance(given, str) else given
    if not isinstance(given, Mapping):
        raise TypeError(f'must map "s3://" or the like to settings, not be {type(given).__name__}')

    stores: dict[str, StoreSettings] = {}
    for scope, settings in given.items():
        if not isinstance(scope, str) or not (found := _SCOPE.fullmatch(scope)):
            raise ValueError('each key is "s3://", "gs://" or "az://", with or without a bucket')
        scope, kind = f"{found[1]}://{found[2] or ''}", SETTINGS_OF_SCHEME[found[1]]
        if is_json and isinstance(settings, dict):
            settings = kind(**settings)
        if not isinstance(settings, kind):
            raise TypeError(f"{scope} takes {kind.__name__}, not {type(settings).__name__}")
        if scope in stores:
            raise ValueError(f"{scope} is given twice")
        stores[scope] = settings
    return stores


def scope_of(stores: Mapping[str, StoreSettings], scheme: str, bucket: str) -> str:
    """Return the key of the settings for a bucket. `stores` need not have the scheme's."""
    own = f"{scheme}://{bucket}"
    return own if own in stores else f"{scheme}://"


def settings_for(stores: Mapping[str, StoreSettings], source: Source) -> StoreSettings | None:
    """Return the settings that `stores` has for a source, if any."""
    return stores.get(scope_of(stores, source.scheme, source.host))


def checked_endpoint(url: str, origin: str) -> str:
    """Return a service's URL without a slash at its end. `origin` names where it came from."""
    found = _ENDPOINT.fullmatch(url)
    if not found or not 0 < int((found[2] or ":1")[1:]) < 1 << 16:
        raise ValueError(
            f"{origin} must be a URL such as https://host:9000, with no password and no query"
        )
    return url.rstrip("/")


def _from_json(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError as error:
        reason = str(error)
    # This is outside the handler, because that error holds the whole text, and would be chained.
    raise ValueError(f"not valid JSON: {reason}")


def _checked_type(annotation: Any) -> Any:
    """Return what `isinstance` takes for a field. A path has been made a string by then."""
    return str | None if annotation == str | os.PathLike[str] | None else annotation
