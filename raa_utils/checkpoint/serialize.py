"""Converts an object and its attributes to a tree that torch.load reads with weights_only=True.

A leaf is None, a bool, a number or a string. Every other node is a dict whose "kind" says what it was.
"""

import sys
from collections import deque
from contextlib import suppress
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from ..graphs import GraphedStep
from . import arrays, rng

LEAF_TYPES = (type(None), bool, int, float, str)
STATELESS_TYPES = (torch.device, torch.dtype, np.dtype, PurePath, range, type, ModuleType, gym.Env, GraphedStep)
IMMUTABLE_TYPES = (tuple, frozenset, np.generic, bytes)  # two references to one of these are not an alias
SEQUENCE_TYPES = {"list": list, "deque": deque, "set": set, "frozenset": frozenset, "tuple": tuple}
DEVICE_OPTIONS = ("params", "fused", "foreach", "capturable")  # not stored, so that a run can change its device
MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}
OPTIMIZER_INTERNALS = ("state", "param_groups", "defaults")
TORCH_PRIVATE_PREFIXES = ("_flat_weight", "_optimizer_", "_opt_called", "_warned_", "_zero_grad_", "_step_supports_")
MAX_ALIAS_CHECKSUM_BYTES = 1 << 20


class RawNode:
    """A node that a migration builds itself. Serializer only numbers it, and serializes its fields."""

    def __init__(self, kind: str, serialized: dict[str, Any] | None = None, **fields: Any) -> None:
        self.kind = kind
        self.serialized = serialized or {}
        self.fields = fields


def is_plain_object(value: Any) -> bool:
    """Whether its __dict__ is its whole state. The standard library's objects hold files, threads and locks."""
    is_standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names - {"__main__"}
    is_pure_python = type(value).__new__ is object.__new__ and hasattr(value, "__dict__")
    return isinstance(value, SimpleNamespace) or (is_pure_python and not is_standard)


def get_attributes(value: Any) -> dict[str, Any]:
    """For a network, the attributes and buffers of all its submodules, by dotted name."""
    if isinstance(value, nn.Module):
        return {
            f"{prefix}.{name}".removeprefix("."): attribute
            for prefix, module in value.named_modules()
            for name, attribute in (get_non_torch_attributes(module, MODULE_INTERNALS) | module._buffers).items()
        }
    if isinstance(value, torch.optim.Optimizer):
        return get_non_torch_attributes(value, OPTIMIZER_INTERNALS)
    return getattr(value, "__dict__", {})


def get_non_torch_attributes(value: Any, internal_names: Any) -> dict[str, Any]:
    is_torch_class = type(value).__module__.startswith("torch.")
    return {
        name: attribute
        for name, attribute in vars(value).items()
        if not (name in internal_names or name.startswith(TORCH_PRIVATE_PREFIXES))
        and not (callable(attribute) and (is_torch_class or hasattr(type(value), name)))  # activations, wrapped methods
    }


def get_weights(module: nn.Module) -> dict[str, Any]:
    buffers = dict(module.named_buffers())
    return {name: value for name, value in module.state_dict().items() if name not in buffers}


def get_frozen_parameters(module: nn.Module) -> list[str]:
    return [name for name, parameter in module.named_parameters() if not parameter.requires_grad]


def get_group_options(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [{key: x for key, x in group.items() if key not in DEVICE_OPTIONS} for group in optimizer.param_groups]


class Serializer:
    def __init__(self, device: torch.device, exclude: object = None) -> None:
        self.device = device
        self.exclude = exclude
        self.visited: dict[int, tuple[int, Any]] = {}  # id -> (node number, value); the reference keeps the id unique
        self.unsupported_paths: list[str] = []

    def get_instances[T](self, cls: type[T]) -> list[T]:
        return [value for _, value in self.visited.values() if isinstance(value, cls)]

    def serialize(self, value: Any, path: str = "agent") -> Any:
        if type(value) in LEAF_TYPES:
            return value
        if value is self.exclude or isinstance(value, STATELESS_TYPES):
            return {"kind": "skipped"}
        if id(value) in self.visited:
            return self.make_alias_node(value)
        number = None
        if not isinstance(value, IMMUTABLE_TYPES):
            number = len(self.visited)
            self.visited[id(value)] = number, value
        with suppress(TypeError, BufferError):  # also raised for an array of a dtype that torch lacks
            return self.make_node(value, path) | {"name": type(value).__name__, "number": number}
        self.unsupported_paths.append(f"{path} ({type(value).__name__})")
        return {"kind": "skipped", "number": number}

    def make_alias_node(self, value: Any) -> dict[str, Any]:
        node = {"kind": "alias", "of": self.visited[id(value)][0]}
        if isinstance(value, Tensor | np.ndarray) and value.nbytes <= MAX_ALIAS_CHECKSUM_BYTES:
            with suppress(TypeError, BufferError):  # identifies a constant that agent.metrics also refers to
                node["checksum"] = arrays.compute_checksum(arrays.serialize_array(value))
        return node

    def make_node(self, value: Any, path: str) -> dict[str, Any]:
        def serialize_fields(kind: str, **fields: Any) -> dict[str, Any]:
            return {"kind": kind} | {name: self.serialize(field, path) for name, field in fields.items()}

        if isinstance(value, RawNode):
            return serialize_fields(value.kind, **value.fields) | value.serialized
        if isinstance(value, bytes):  # weights_only refuses empty ones
            return {"kind": "bytes", "hex": value.hex()}
        if isinstance(value, Tensor):
            return {"kind": "tensor", "on_device": value.device.type == self.device.type} | arrays.serialize_array(
                value
            )
        if isinstance(value, np.ndarray | np.generic):
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {"kind": kind} | arrays.serialize_array(np.asarray(value))
        if isinstance(value, rng.Generator):
            return {"kind": "generator", "state": rng.get_state(value)}
        if isinstance(value, nn.Module):
            node = serialize_fields(
                "module", weights=get_weights(value), frozen_parameters=get_frozen_parameters(value)
            )
        elif isinstance(value, torch.optim.Optimizer):
            moments = value.state_dict()["state"]
            node = serialize_fields("optimizer", moments=moments, param_groups=get_group_options(value))
        elif isinstance(value, dict):
            pairs = [[self.serialize(key, path), self.serialize(x, f"{path}[{key!r}]")] for key, x in value.items()]
            node = {"kind": "dict", "items": pairs}
        elif kind := next((kind for kind, cls in SEQUENCE_TYPES.items() if isinstance(value, cls)), ""):
            items = [self.serialize(item, f"{path}[]") for item in value]
            node = {"kind": kind, "maxlen": getattr(value, "maxlen", None), "items": items}
        elif hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and path != "agent":
            return serialize_fields("stateful", state_dict=value.state_dict())  # such as a scheduler
        elif is_plain_object(value):
            node = {"kind": "object"}
        else:
            raise TypeError(f"{path} cannot be serialized")
        attributes = {name: self.serialize(x, f"{path}.{name}") for name, x in get_attributes(value).items()}
        return node | {"attributes": attributes}
