"""Adapts a stored agent to code that has been edited since it was stored.

A constant is a value that training never changed. It is not state, so it comes from the current code. Everything else
is restored, and must still have an attribute to be restored into.
"""

import inspect
import linecache
import re
from typing import Any

from ..protocol import Agent
from . import arrays
from .tree import Slot, compute_digest, contains_array, get_children, get_kind


class EditReconciler:
    def __init__(self, agent: Agent, stored_digests: dict[str, str | None], is_edited: bool) -> None:
        self.stored_digests = stored_digests  # of the agent as first constructed; None where it is not a constant
        self.is_edited = is_edited
        self.source = read_agent_source(agent)
        self.edited_paths: list[str] = []
        self.irreproducible_paths: list[str] = []

    def reconcile(self, node: Any, fresh_node: Any, path: str) -> None:
        """Edits the stored node in place. fresh_node is what the current Agent.__init__ built at the same path."""
        if not (isinstance(node, dict) and isinstance(fresh_node, dict)):
            return
        if self.is_edited and "chunks" in node and "chunks" in fresh_node:
            arrays.promote_dtype(node, fresh_node)
        children = get_children(node, path)
        fresh_children = get_children(fresh_node, path)
        for child_path, slot in children.items():
            if child_path not in fresh_children:
                self.reconcile_removed_child(node, slot, child_path)
            elif self.stored_digests.get(child_path):
                self.reconcile_constant(slot, fresh_children[child_path].get_node(), child_path)
            else:
                self.reconcile(slot.get_node(), fresh_children[child_path].get_node(), child_path)
        if node["kind"] == "dict" and path in self.stored_digests:  # keep the keys that the edit added
            for child_path in fresh_children.keys() - children.keys() - self.stored_digests.keys():
                if isinstance(pair := fresh_children[child_path].container, list):
                    node["items"].append([pair[0], {"kind": "skipped"}])

    def reconcile_constant(self, slot: Slot, fresh_node: Any, path: str) -> None:
        if compute_digest(fresh_node) == self.stored_digests[path]:
            return
        if not self.is_edited and contains_array(slot.get_node()):  # most likely drawn without a seed
            self.irreproducible_paths.append(path)
        else:
            self.edited_paths.append(path)
            skip_node(slot)

    def reconcile_removed_child(self, parent: dict[str, Any], slot: Slot, path: str) -> None:
        is_list_item = slot.container is parent.get("items")
        if is_list_item or get_kind(slot.get_node()) == "skipped":
            return
        if self.stored_digests.get(path):
            skip_node(slot)
        elif slot.container is parent.get("attributes") and not self.is_created_by_training(parent, slot.key, path):
            raise ValueError(f"it stores {path}, which the agent no longer has. Undo the rename or removal to resume")

    def is_created_by_training(self, parent: dict[str, Any], name: str, path: str) -> bool:
        """Such an attribute is absent from a new agent, so only the source can show that it was renamed."""
        if path in self.stored_digests:
            return False
        is_own_class = parent["kind"] != "object" or re.search(rf"\bclass {parent['name']}\b", self.source)
        identifier = re.escape(name.rpartition(".")[2])
        return not (self.is_edited and is_own_class) or bool(re.search(rf"[.'\"]{identifier}\b", self.source))

    def get_warnings(self) -> list[str]:
        warnings = []
        if self.edited_paths:
            warnings.append(f"Using the new initial value of {', '.join(self.edited_paths)}")
        if self.irreproducible_paths:
            paths = ", ".join(self.irreproducible_paths)
            warnings.append(f"Restored {paths}, whose initial value differs although the script is unchanged")
        if self.is_edited and not self.stored_digests:
            warnings.append(
                "This checkpoint's format does not mark constants, so edits to stored values are overridden"
            )
        return warnings


def skip_node(slot: Slot) -> None:
    node = slot.get_node()
    slot.container[slot.key] = {"kind": "skipped", "number": node.get("number") if isinstance(node, dict) else None}


def read_agent_source(agent: Agent) -> str:
    """The text of the files, or notebook cells, that define the agent's class and its bases."""
    methods = [value for cls in type(agent).__mro__ for value in vars(cls).values() if inspect.isfunction(value)]
    linecache.checkcache()
    return "".join(line for name in {x.__code__.co_filename for x in methods} for line in linecache.getlines(name))
