"""Leaves out of the reference what would only distract its reader."""

import griffe


class HideNoise(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **_: object) -> None:
        # A constructor is public if its docstring, or that of its class, describes the arguments.
        if constructor := cls.members.get("__init__"):
            docstrings = (each.docstring.value for each in (cls, constructor) if each.docstring)
            if not any("Args:" in text for text in docstrings):
                del cls.members["__init__"]
        # The members of `Request` are shown once, and not again for each kind of request.
        cls.bases = [base for base in cls.bases if str(base).partition("[")[0] != "Request"]

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: object) -> None:
        if attr.labels == {"instance-attribute"}:  # Its value is an expression in a constructor.
            attr.value = None
