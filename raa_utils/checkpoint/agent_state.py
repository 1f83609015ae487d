"""The agent's part of a checkpoint: what training changed, and the names of what cannot be saved."""

import inspect
from typing import Any

import torch
from torch import nn

from ..config import get_modified_flags, to_json_value
from ..messages import print_warning
from ..protocol import Agent, Args, get_script_namespace
from .deserialize import Deserializer
from .edits import EditReconciler
from .migrations.renames import rename_attributes
from .serialize import LEAF_TYPES, Serializer
from .tree import compute_digests


class AgentState:
    """Construct it before training: it compares later values with the ones that Agent.__init__ gave."""

    def __init__(self, agent: Agent, args: Args, device: torch.device) -> None:
        self.agent = agent
        self.args = args
        self.device = device
        self.initial_flags = to_json_value(vars(args))
        self.initial_globals = get_script_globals(agent)
        serializer = Serializer(device, exclude=args)
        self.initial_digests = compute_digests(serializer.serialize(agent))  # None: not a constant
        self.optimizers = serializer.get_instances(torch.optim.Optimizer)
        self.warnings = dict.fromkeys(map(format_unsaved_warning, serializer.unsupported_paths), False)  # True: printed

    def serialize(self) -> dict[str, Any]:
        serializer = Serializer(self.device, exclude=self.args)
        tree = serializer.serialize(self.agent)
        for module in serializer.get_instances(nn.Module):
            if not all(weight.isfinite().all() for weight in module.parameters()):
                raise FloatingPointError("a weight is NaN or infinite")
        modified_globals = [
            name for name, value in get_script_globals(self.agent).items() if value != self.initial_globals.get(name)
        ]
        for path in serializer.unsupported_paths + modified_globals:
            self.warnings.setdefault(format_unsaved_warning(path), False)
        constant_paths = {path for path, digest in self.initial_digests.items() if digest}
        digests = compute_digests(tree, self.initial_digests.keys(), constant_paths)
        self.initial_digests |= {
            path: None for path in constant_paths if digests.get(path) != self.initial_digests[path]
        }
        modified_flags = Serializer(self.device).serialize(get_modified_flags(self.args, self.initial_flags), "args")
        return {"agent": tree, "args": modified_flags, "initial_digests": self.initial_digests}

    def restore(self, checkpoint: dict[str, Any], is_edited: bool) -> None:
        """Takes the agent's tree out of the checkpoint, so that its memory is freed as it is copied."""
        tree = checkpoint.pop("agent")
        serializer = Serializer(self.device, exclude=self.args)
        fresh_tree = serializer.serialize(self.agent)
        stored_digests = checkpoint.get("initial_digests", {})
        rename_attributes(tree, fresh_tree, stored_digests)
        reconciler = EditReconciler(self.agent, stored_digests, is_edited)
        reconciler.reconcile(tree, fresh_tree, "agent")
        self.warnings |= dict.fromkeys(reconciler.get_warnings(), False)
        self.initial_digests |= {
            path: None for path, digest in stored_digests.items() if digest is None and path in self.initial_digests
        }
        classes = get_script_namespace(self.agent)
        Deserializer(self.device, classes, serializer.get_instances(nn.Module)).deserialize(tree, self.agent)
        vars(self.args).update(Deserializer(self.device, classes).deserialize(checkpoint["args"]))

    def print_warnings(self) -> None:
        """Prints each warning once."""
        for warning, is_printed in self.warnings.items():
            if not is_printed:
                print_warning(warning)
        self.warnings = dict.fromkeys(self.warnings, True)


def format_unsaved_warning(path: str) -> str:
    return f"{path} is not checkpointed and is reinitialized on resume"


def get_script_globals(agent: Agent) -> dict[str, str]:
    """The numbers and strings that the script keeps in globals and class attributes, outside the agent."""
    namespace = get_script_namespace(agent)
    values = dict(namespace)
    for class_name, definition in namespace.items():
        if inspect.isclass(definition) and definition.__module__ == namespace["__name__"]:
            values |= {f"{class_name}.{name}": value for name, value in vars(definition).items()}
    return {name: repr(value) for name, value in values.items() if type(value) in LEAF_TYPES and "__" not in name}
