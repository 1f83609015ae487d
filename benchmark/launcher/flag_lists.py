"""Parses the comma-separated flag lists of --flags and --variants, and converts them for a script."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from analysis.flags import parse_env_kwargs

from .scripts import find_field_name, get_default_flags

type FlagList = dict[str, str | None]  # by hyphenated name; None for a switch

RESERVED_FLAGS = {"seed": "--first-seed and --seeds", "env-id": "--env-ids", "run-dir": "--out"}
JSON_VALUE_START = re.compile(r"[^,=]*=\s*(?=[{\[])")


def split_flag_list(text: str) -> list[str]:
    """Splits at commas, except inside a value that is a JSON object or array."""
    items = []
    remainder = text
    while remainder:
        value_end = 0
        if match := JSON_VALUE_START.match(remainder):
            try:
                _, value_end = json.JSONDecoder().raw_decode(remainder, match.end())
            except ValueError:
                value_end = 0  # ordinary text; normalize_env_kwargs reports it where JSON is required
        suffix, _, next_remainder = remainder[value_end:].partition(",")
        items.append((remainder[:value_end] + suffix).strip())
        remainder = next_remainder
    return [item for item in items if item]


def normalize_env_kwargs(value: str | None, text: str) -> str:
    try:
        return json.dumps(parse_env_kwargs(value or ""))
    except ValueError:
        sys.exit(f'{text}: env-kwargs must be a JSON object, such as env-kwargs={{"g": 1}}')


def parse_flag_list(text: str) -> FlagList:
    """Parses "m=3,no-cuda" as {"m": "3", "no-cuda": None}."""
    flags: FlagList = {}
    for item in split_flag_list(text):
        name, separator, value = item.partition("=")
        name = name.strip().lstrip("-").replace("_", "-")
        if name in RESERVED_FLAGS:
            sys.exit(f"{item}: the sweep sets this flag itself; use {RESERVED_FLAGS[name]}")
        if name in flags:
            sys.exit(f"{text}: {name} is given twice; give each value as a separate variant")
        flags[name] = value.strip() if separator else None
        if name == "env-kwargs":
            flags[name] = normalize_env_kwargs(flags[name], text)
    return flags


def convert_to_fields(flags: FlagList, script: Path) -> dict[str, str | bool | None]:
    """By field of the script's Args, with each spelling of a switch as a bool. Omits flags that the script lacks."""
    fields: dict[str, str | bool | None] = {}
    for flag, value in flags.items():
        name = find_field_name(flag, script)
        if name is None:
            continue
        if not isinstance(get_default_flags(script)[name], bool):
            fields[name] = value
        elif value is None or value.lower() in ("true", "false"):
            is_negated = name != flag.replace("-", "_")
            fields[name] = (value is None or value.lower() == "true") != is_negated
        else:
            sys.exit(f"{flag}={value}: this flag is a switch; give no value, true or false")
    return fields


def parse_count(name: str, value: Any) -> int:
    try:
        count = int(float(value))
    except TypeError, ValueError, OverflowError:
        sys.exit(f"{name} must be a number, not {value}")
    if count < 1:
        sys.exit(f"{name} must be at least 1, not {value}")
    return count
