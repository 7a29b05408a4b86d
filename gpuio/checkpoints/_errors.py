"""The error for a name that a file, or a load, does not have."""


class MissingTensorError(KeyError, ValueError):
    __str__ = ValueError.__str__  # KeyError would put the whole message in quotes.
