"""Migrates a checkpoint of format 1, in which each script listed its own state. renames.py updates its names."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..serialize import RawNode, Serializer

MOMENT_NAMES = ("exp_avg", "exp_avg_sq")


def unstack_critics(stacked: list[Tensor]) -> list[Tensor]:
    """Each critic's weight, bias, weight, ... from both critics' three weights followed by their three biases."""
    layers = list(zip(stacked[:3], stacked[3:], strict=True))
    return [tensor for i in (0, 1) for weight, bias in layers for tensor in (weight[i], bias[i, :, 0])]


def make_module_node(networks: dict[str, Tensor], index: int) -> RawNode:
    weights = {name.partition(".")[2]: tensor for name, tensor in networks.items() if name.startswith(f"{index}.")}
    if "weights.0" in weights:
        names = [f"{critic}.{layer}.{part}" for critic in (0, 1) for layer in (0, 2, 4) for part in ("weight", "bias")]
        weights = dict(zip(names, unstack_critics(list(weights.values())), strict=True))
    return RawNode("module", weights=weights)


def make_optimizer_node(moments: dict[int, dict[str, Tensor]], is_stacked: bool = False) -> RawNode:
    if is_stacked and moments:
        unstacked = {name: unstack_critics([moments[i][name] for i in range(6)]) for name in MOMENT_NAMES}
        step = moments[0]["step"]
        moments = {i: {"step": step.clone()} | {name: unstacked[name][i] for name in MOMENT_NAMES} for i in range(12)}
    return RawNode("optimizer", moments=moments, param_groups=[])


def make_array_node(chunks: list[Tensor]) -> RawNode:
    """Reuses the chunks, so that a full buffer is never in memory twice."""
    return RawNode("array", {"chunks": chunks, "shape": (sum(map(len, chunks)), *chunks[0].shape[1:])})


def migrate_agent(state: dict[str, Any]) -> SimpleNamespace:
    network_count = len({name.partition(".")[0] for name in state["networks"]})
    policy, *targets = (make_module_node(state["networks"], index) for index in range(network_count))
    buffer = SimpleNamespace(rows=make_array_node(state["buffer"]["rows"]))
    agent = SimpleNamespace(policy=policy, metrics=state["metrics"], buffer=buffer)
    if "frames" in state["buffer"]:
        buffer.frames = make_array_node(state["buffer"]["frames"])
        vars(buffer).update(zip(("stack", "frames_added", "added", "oldest"), state["buffer"]["position"], strict=True))
        agent.optimizer = make_optimizer_node(state["optimizers"][0])
    else:
        buffer.added = state["buffer"]["added"]
        agent.critic, agent.target_policy, *targets = targets
        agent.actor_optimizer = make_optimizer_node(state["optimizers"][0])
        agent.critic_optimizer = make_optimizer_node(state["optimizers"][1], is_stacked=True)
    if "restart" in state:
        agent.history = targets
        agent.minibatches = state["minibatches"]
        agent.restart = SimpleNamespace(**state["restart"])
    else:
        (agent.target,) = targets
    return agent


def migrate(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has one episode, no digest of it, and only torch's global generator."""
    serialize = Serializer(torch.device("cpu")).serialize
    env = checkpoint["env"]
    persistent_state = serialize({"np_random.0": RawNode("generator", {"state": env["rng"]})})
    snapshot = {"persistent_state": persistent_state, "emulator": env.get("emulator"), "rng": {}}
    actions = np.array(env["actions"], np.int64 if "frames" in checkpoint["agent"]["buffer"] else np.float32)
    episode = {"start": snapshot, "actions": serialize(actions), "digest": None}
    return {
        "step": checkpoint["step"],
        "agent": serialize(migrate_agent(checkpoint["agent"])),
        "args": serialize({}),
        "episode": {"episodes": [episode], "numeric_attributes": {}, "snapshot": snapshot},
        "rng": {"torch": checkpoint["rng"]},
        "metrics": checkpoint["metrics"],
    }
