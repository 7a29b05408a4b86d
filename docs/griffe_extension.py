"""Keeps the reference from showing how to construct a class that only gpuio constructs."""

import griffe


class HideInternalConstructors(griffe.Extension):
    """A constructor is public if its docstring, or that of its class, describes the arguments."""

    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        if constructor := cls.members.get("__init__"):
            docstrings = (each.docstring.value for each in (cls, constructor) if each.docstring)
            if not any("Args:" in text for text in docstrings):
                del cls.members["__init__"]
