"""Migrates the attributes that the scripts have renamed since version 0.3.0.

This depends on the agent, not on the format: a copy of an earlier script keeps the earlier names, in any format.
"""

import copy
from typing import Any

RENAMES = {
    "agent": {"actions": "action_count"},
    "agent.buffer": {
        "added": "transition_count",
        "frames_added": "frame_count",
        "oldest": "oldest_index",
        "stack": "stack_ids",
    },
    "agent.restart": {"updates": "update_count", "total": "residual_sum", "best": "previous_residual_sum"},
}


def find_attributes(tree: Any, path: str) -> dict[str, Any]:
    for name in path.split(".")[1:]:
        tree = tree.get("attributes", {}).get(name) if isinstance(tree, dict) else None
    return tree.get("attributes", {}) if isinstance(tree, dict) else {}


def rename_attributes(tree: dict[str, Any], fresh_tree: dict[str, Any], digests: dict[str, str | None]) -> None:
    """Edits the stored tree and digests to have the names of fresh_tree."""
    for path, renames in RENAMES.items():
        attributes = find_attributes(tree, path)
        fresh_attributes = find_attributes(fresh_tree, path)
        for old_name, name in renames.items():
            if old_name in attributes and old_name not in fresh_attributes and name in fresh_attributes:
                attributes[name] = attributes.pop(old_name)
                if f"{path}.{old_name}" in digests:
                    digests[f"{path}.{name}"] = digests.pop(f"{path}.{old_name}")
    if "minibatch_version" in fresh_tree["attributes"] and "minibatch_version" not in tree["attributes"]:
        migrate_minibatches(tree["attributes"])


def migrate_minibatches(agent: dict[str, Any]) -> None:
    """Pending minibatches were always current, and their residual was stored only among the metrics."""
    depth = agent["restart"]["attributes"]["depth"]
    agent["minibatch_version"] = {"kind": "tuple", "name": "tuple", "items": [0, depth]}
    for minibatch in agent["minibatches"]["items"]:
        residual = next(node for name, node in agent["metrics"]["items"] if name == "raa/residual")
        minibatch["items"].append(copy.deepcopy(residual) | {"number": None})
