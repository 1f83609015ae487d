"""Migrates a checkpoint of format 2, which has other field names and does not mark constants."""

from typing import Any

from ..episode import number_repeated_names

FIELD_NAMES = {
    "module": {"state": "weights"},
    "optimizer": {"state": "moments", "groups": "param_groups"},
    "stateful": {"state": "state_dict"},
}


def migrate_node(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    kind = node["kind"]
    for old_name, name in FIELD_NAMES.get(kind, {}).items():
        node[name] = migrate_node(node.pop(old_name))
    if kind == "kept":
        node["kind"] = "skipped"
    elif kind == "module":  # a dict of submodules, each a dict of attributes
        node["attributes"] = {
            f"{prefix}.{name}".removeprefix("."): migrate_node(attribute)
            for prefix, attributes in node["attributes"]["items"]
            for name, attribute in attributes["items"]
        }
    elif kind == "object":
        node["attributes"] = {name: migrate_node(attribute) for name, attribute in node.pop("items").items()}
    elif kind == "dict":
        node["items"] = [[migrate_node(key), migrate_node(item)] for key, item in node["items"]]
    elif "items" in node:
        node["items"] = [migrate_node(item) for item in node["items"]]
    return node


def migrate_snapshot(snapshot: dict[str, Any]) -> dict[str, Any]:
    if "error" in snapshot:
        return snapshot
    state = migrate_node(snapshot["carried"])
    keys = number_repeated_names(key.rpartition(".")[2] for key, _ in state["items"])  # were "{depth}.{name}"
    state["items"] = [[key, item] for key, (_, item) in zip(keys, state["items"], strict=True)]
    return {"persistent_state": state, "emulator": snapshot["emulator"], "rng": snapshot["generators"]}


def migrate(checkpoint: dict[str, Any]) -> dict[str, Any]:
    journal = checkpoint["journal"]
    episodes = [
        episode | {"start": migrate_snapshot(episode["start"]), "actions": migrate_node(episode["actions"])}
        for episode in journal["episodes"]
    ]
    snapshot = migrate_snapshot(journal["now"])
    return {
        "step": checkpoint["step"],
        "agent": migrate_node(checkpoint["agent"]),
        "args": migrate_node(checkpoint["args"]),
        "episode": {"episodes": episodes, "numeric_attributes": journal["numbers"], "snapshot": snapshot},
        "rng": checkpoint["generators"],
        "metrics": checkpoint["metrics"],
        "unevaluated": checkpoint["unevaluated"],
    }
