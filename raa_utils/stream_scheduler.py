"""Distributes a step's operators over several streams, so that its graph runs the independent ones concurrently."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def get_storages(tree: Any) -> list[Any]:
    return [x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, Tensor)]


def get_mutated_storages(operator: Any, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    if "batch_norm" in operator.name():  # its schema omits that it writes the running statistics
        return get_storages(args)
    parameters = operator._schema.arguments
    arguments = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
    return get_storages([arguments.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write])


class StreamScheduler(TorchDispatchMode):
    """An operator waits only for those that wrote what it reads, or read what it writes."""

    def __init__(self, streams: list[torch.cuda.Stream]) -> None:
        super().__init__()
        self.last_event: dict[Any, Any] = dict.fromkeys(streams)  # each stream's last event, least recently used first
        # Keyed by storage, which also keeps the allocator from reusing memory that another stream still reads.
        self.write_event: dict[Any, Any] = {}
        self.read_events: dict[Any, list[Any]] = defaultdict(list)

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.is_view and not torch.is_inference_mode_enabled():  # there, reshape and the like may copy
            return operator(*args, **kwargs)
        read = get_storages([args, kwargs])
        written = get_mutated_storages(operator, args, kwargs)
        events = [self.write_event[x] for x in read if x in self.write_event]
        events += [event for x in written for event in self.read_events[x]]
        dependencies = (stream for stream, event in self.last_event.items() if event in events)
        stream = next(dependencies, next(iter(self.last_event)))
        for event in events:
            stream.wait_event(event)
        with torch.cuda.stream(stream):
            result = operator(*args, **kwargs)
        del self.last_event[stream]
        self.last_event[stream] = event = stream.record_event()
        for x in read:
            self.read_events[x].append(event)
        for x in written + get_storages(result):
            self.write_event[x] = event
            self.read_events[x] = []
        return result


@contextmanager
def distribute_over_streams(streams: list[torch.cuda.Stream]) -> Iterator[None]:
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    scheduler = StreamScheduler(streams)  # it holds the step's memory until the streams have joined
    try:
        with scheduler:
            yield
    finally:
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)
