"""Loads a tree from serialize.py into live objects."""

import copy
import inspect
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import arrays, rng
from .serialize import SEQUENCE_TYPES, get_attributes, get_frozen_parameters, get_group_options, is_plain_object
from .tree import get_kind

LOADER_NAMES = {"tensor": "array", "scalar": "array"} | dict.fromkeys(SEQUENCE_TYPES, "sequence")
type Node = dict[str, Any]


class Deserializer:
    """Loads in place where it can, since optimizers and views refer to the live objects, and constructs the rest."""

    def __init__(
        self, device: torch.device, classes: Mapping[str, Any] | None = None, modules: Sequence[nn.Module] = ()
    ) -> None:
        self.device = device
        self.classes = {"SimpleNamespace": SimpleNamespace, **(classes or {})}
        self.modules = modules  # templates for the networks that training created
        self.loaded: dict[int, Any] = {}  # by node number
        self.loaded_ids: set[int] = set()

    def deserialize(self, node: Any, live: Any = None, path: str = "agent") -> Any:
        if not isinstance(node, dict):
            return node
        if node["kind"] == "alias":
            return self.loaded.get(node["of"], live)
        if node["kind"] == "skipped":
            return self.register(node, live)
        if id(live) in self.loaded_ids:  # one object at construction, and two in the checkpoint
            live = None
        return getattr(self, f"load_{LOADER_NAMES.get(node['kind'], node['kind'])}")(node, live, path)

    def register(self, node: Node, value: Any) -> Any:
        if node.get("number") is not None and value is not None:
            self.loaded[node["number"]] = value
            self.loaded_ids.add(id(value))
        return value

    def load_attributes(self, node: Node, live: Any, path: str) -> Any:
        live_attributes = get_attributes(self.register(node, live))
        for name, child in node.get("attributes", {}).items():
            if name in live_attributes or get_kind(child) != "skipped":
                value = self.deserialize(child, live_attributes.get(name), f"{path}.{name}")
                if isinstance(live, nn.Module):
                    module_name, _, attribute_name = name.rpartition(".")
                    setattr(live.get_submodule(module_name), attribute_name, value)
                else:
                    vars(live)[name] = value  # also for a frozen dataclass
        return live

    def load_array(self, node: Node, live: Any, path: str) -> Any:
        array_type = Tensor if node["kind"] == "tensor" else np.ndarray
        if not (isinstance(live, array_type) and arrays.can_load_into(live, node)):
            if getattr(live, "requires_grad", False) and live.is_leaf:
                raise ValueError(f"{path} has shape {tuple(live.shape)}, but was saved with {node['shape']}")
            if array_type is Tensor:
                live = node["chunks"][0].new_zeros(node["shape"], device=self.device if node["on_device"] else "cpu")
            else:
                live = np.zeros(node["shape"], node["chunks"][0].numpy().dtype)
        arrays.load_into(live, node)
        return self.register(node, live[()] if node["kind"] == "scalar" else live)

    def load_bytes(self, node: Node, live: Any, path: str) -> bytes:
        return bytes.fromhex(node["hex"])

    def load_generator(self, node: Node, live: Any, path: str) -> rng.Generator:
        if not isinstance(live, rng.Generator):
            live = rng.make_generator(node["name"], node["state"])
        rng.set_state(live, node["state"])
        return self.register(node, live)

    def load_module(self, node: Node, live: Any, path: str) -> nn.Module:
        weights = self.deserialize(node["weights"])
        if not isinstance(live, nn.Module):  # training created it, most likely as a copy
            templates = [module for module in self.modules if has_shapes(module, weights)]
            if not templates:
                raise make_missing_error(node, path)
            live = copy.deepcopy(templates[0])
        buffers = {name: buffer for name, buffer in live.named_buffers() if name in live.state_dict()}
        try:
            live.load_state_dict(buffers | weights)
        except RuntimeError as error:
            raise ValueError(f"{path} is not the network that was saved: {error}") from None
        if "frozen_parameters" in node:
            frozen_names = self.deserialize(node["frozen_parameters"], get_frozen_parameters(live))
            for name, parameter in live.named_parameters():
                parameter.requires_grad_(name not in frozen_names)
        return self.load_attributes(node, live, path)

    def load_optimizer(self, node: Node, live: Any, path: str) -> torch.optim.Optimizer:
        if not isinstance(live, torch.optim.Optimizer):
            raise make_missing_error(node, path)
        groups = self.deserialize(node["param_groups"], get_group_options(live))
        live.load_state_dict(live.state_dict() | {"state": self.deserialize(node["moments"])})
        for weight, moments in live.state.items():  # a fused kernel pairs them with the weight by memory order
            for name, moment in moments.items():
                if isinstance(moment, Tensor) and moment.ndim and moment.shape == weight.shape:
                    moments[name] = torch.empty_like(weight).copy_(moment)
        for group, options in zip(live.param_groups, groups, strict=False):
            group.update(options)
        return self.load_attributes(node, live, path)

    def load_stateful(self, node: Node, live: Any, path: str) -> Any:
        if not hasattr(live, "load_state_dict"):
            raise make_missing_error(node, path)
        live.load_state_dict(self.deserialize(node["state_dict"], copy.copy(live.state_dict()), path))
        return self.register(node, live)

    def load_sequence(self, node: Node, live: Any, path: str) -> Any:
        sequence_type = SEQUENCE_TYPES[node["kind"]]
        live_items: Any = iter(list(live) if isinstance(live, sequence_type) else [])
        items = (self.deserialize(item, next(live_items, None), f"{path}[]") for item in node["items"])
        if sequence_type in (tuple, frozenset):
            named_tuple = self.classes.get(node["name"], type(live))
            return self.register(node, getattr(named_tuple, "_make", sequence_type)(items))
        if not isinstance(live, sequence_type):
            live = deque(maxlen=node["maxlen"]) if sequence_type is deque else self.construct(node, sequence_type)
        self.register(node, live).clear()
        (live.update if sequence_type is set else live.extend)(list(items))
        return self.load_attributes(node, live, path)

    def load_dict(self, node: Node, live: Any, path: str) -> Any:
        live = self.register(node, live if isinstance(live, dict) else self.construct(node, dict))
        previous = copy.copy(live)
        live.clear()
        for key_node, item in node["items"]:
            key = self.deserialize(key_node)
            if key in previous or get_kind(item) != "skipped":
                live_item = previous[key] if isinstance(previous, defaultdict) else previous.get(key)
                live[key] = self.deserialize(item, live_item, f"{path}[{key!r}]")
        return self.load_attributes(node, live, path) if hasattr(live, "__dict__") else live

    def load_object(self, node: Node, live: Any, path: str) -> Any:
        if not is_plain_object(live):
            if not inspect.isclass(self.classes.get(node["name"])):
                raise make_missing_error(node, path)
            live = self.construct(node, object)
        return self.load_attributes(node, live, path)

    def construct(self, node: Node, base: type) -> Any:
        """An uninitialized instance of the stored class if the script has it, and of base otherwise."""
        cls: Any = self.classes.get(node["name"])
        return cls.__new__(cls) if inspect.isclass(cls) and issubclass(cls, base) else base()


def has_shapes(module: nn.Module, weights: dict[str, Any]) -> bool:
    shapes = {name: getattr(value, "shape", None) for name, value in module.state_dict().items()}
    has_all_parameters = all(name in weights for name, _ in module.named_parameters())
    return has_all_parameters and all(shapes.get(name, 0) == getattr(x, "shape", None) for name, x in weights.items())


def make_missing_error(node: Node, path: str) -> ValueError:
    return ValueError(f"there is no {node['name']} at {path} to load into; create one in Agent.__init__")
