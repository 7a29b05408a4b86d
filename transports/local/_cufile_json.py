"""Reads cufile.json, the file of cuFile's settings, in the way that cuFile does."""

import json
import os
import re
import stat
from pathlib import Path
from typing import Any

MAX_SETTINGS_BYTES = 1 << 20
SWITCHES = {
    "allow_compat_mode": "CUFILE_ALLOW_COMPAT_MODE",
    "force_compat_mode": "CUFILE_FORCE_COMPAT_MODE",
    "use_pci_p2pdma": "CUFILE_USE_PCIP2PDMA",
}
"""The switches that matter here, and the environment variables that override them."""

_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//[^\r\n]*|/\*.*?\*/', re.DOTALL)


def cufile_json_path() -> Path:
    return Path(os.environ.get("CUFILE_ENV_PATH_JSON") or "/etc/cufile.json")


def read_cufile_json(path: Path) -> dict[str, Any]:
    """Return the file's properties, or none if it cannot be read or parsed."""
    try:
        return parse_cufile_json(path)
    except (OSError, ValueError):
        return {}


def parse_cufile_json(path: Path) -> dict[str, Any]:
    """Return the file's properties, or raise OSError or ValueError.

    Like cuFile, this accepts comments, and any text after the end of the JSON.
    """
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError("it is not a regular file")
    with path.open("rb") as file:
        content = file.read(MAX_SETTINGS_BYTES + 1)
    if len(content) > MAX_SETTINGS_BYTES:
        raise ValueError(f"it is longer than {MAX_SETTINGS_BYTES >> 20} MiB")
    if json.detect_encoding(content) != "utf-8":
        raise ValueError("cuFile reads only UTF-8 without a byte order mark")
    text = content.decode(errors="replace")
    # A comment's line breaks are kept, so that an error gives the right line number.
    text = _STRING_OR_COMMENT.sub(lambda match: match[1] or " " + "\n" * match[0].count("\n"), text)
    try:
        start = len(text) - len(text.lstrip())
        settings = dict(json.JSONDecoder().raw_decode(text, start)[0].get("properties", {}))
    except (AttributeError, TypeError, RecursionError):
        raise ValueError('it is not an object with "properties"') from None
    for name in SWITCHES:
        if not isinstance(settings.get(name, False), bool):
            raise ValueError(f'"{name}" must be true or false, without quotes')
    return settings


def is_cufile_switch_on(settings: dict[str, Any], name: str) -> bool:
    """Return whether one of `SWITCHES` is on, by its environment variable or else the settings."""
    value = os.environ.get(SWITCHES[name]) or settings.get(name)
    return str(value).lower() in ("true", "1")
