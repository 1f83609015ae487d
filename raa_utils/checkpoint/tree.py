"""Paths and digests of the nodes in a tree from serialize.py."""

import zlib
from collections.abc import Container
from typing import Any, NamedTuple

from . import arrays

CHILD_FIELDS = ("frozen_parameters", "param_groups", "state_dict")
ALWAYS_RESTORED_KINDS = ("module", "optimizer", "generator")  # weights and seeds are drawn, not written


class Slot(NamedTuple):
    """The location of a child node, through which it can be replaced."""

    container: Any
    key: Any

    def get_node(self) -> Any:
        return self.container[self.key]


def get_kind(node: Any) -> str | None:
    return node["kind"] if isinstance(node, dict) else None


def get_children(node: Any, path: str = "") -> dict[str, Slot]:
    """By path. Weights, optimizer moments and a sequence's leaves, which may be millions, are not children."""
    if not isinstance(node, dict):
        return {}
    children = {f"{path}.{field}": Slot(node, field) for field in CHILD_FIELDS if field in node}
    children |= {f"{path}.{name}": Slot(node["attributes"], name) for name in node.get("attributes", ())}
    if node["kind"] == "dict":
        return children | {f"{path}[{pair[0]!r}]": Slot(pair, 1) for pair in node["items"]}
    indices = [index for index, item in enumerate(node.get("items", ())) if isinstance(item, dict)]
    return children | {f"{path}[{index}]": Slot(node["items"], index) for index in indices}


def compute_digest(node: Any) -> str | None:
    """Equal for equal values, and None for a node that is never treated as a constant."""
    if not isinstance(node, dict):
        return repr(node)
    if node["kind"] in ALWAYS_RESTORED_KINDS:
        return None
    if node["kind"] == "alias":
        return node.get("checksum")
    if "chunks" in node:
        return arrays.compute_checksum(node)
    digests = {path: compute_digest(slot.get_node()) for path, slot in get_children(node).items()}
    if None in digests.values():
        return None
    leaves = [item for item in node.get("items", ()) if not isinstance(item, dict | list)]
    return str(zlib.crc32(repr((node["kind"], node.get("hex"), node.get("maxlen"), leaves, digests)).encode()))


def compute_digests(
    node: Any, visit: Container[str] | None = None, hash_only: Container[str] | None = None, path: str = "agent"
) -> dict[str, str | None]:
    """The digest of each node, by path. visit and hash_only limit the work to those paths."""
    is_hashed = path != "agent" and (hash_only is None or path in hash_only)
    digests = {path: compute_digest(node) if is_hashed else None}
    for child_path, slot in get_children(node, path).items():
        if visit is None or child_path in visit:
            digests |= compute_digests(slot.get_node(), visit, hash_only, child_path)
    return digests


def contains_array(node: Any) -> bool:
    if get_kind(node) in ("array", "tensor", "alias"):
        return True
    return any(contains_array(slot.get_node()) for slot in get_children(node).values())
