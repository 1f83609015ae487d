"""A CPU implementation of CUDA's streams and graphs, as far as their contract allows."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from raa_utils import graphs


class Event:
    def __init__(self, calls):
        self.calls = calls


class Stream:
    def __init__(self):
        self.dependencies = frozenset()  # the recorded calls that its next call must follow

    def record_event(self):
        return Event(self.dependencies)

    def wait_event(self, event):
        self.dependencies |= event.calls

    def wait_stream(self, other):
        self.dependencies |= other.dependencies


STREAM_STACK = [Stream()]


class Graph(TorchDispatchMode):
    """A replay repeats the captured operators on the same memory, with no Python, as far out of order as is allowed."""

    def __init__(self):
        super().__init__()
        self.calls = {}
        self.dependencies = {}
        self.replay_count = 0
        self.order = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.namespace == "aten" and not function.is_view and torch.Tag.inplace_view not in function.tags:
            key = object()
            stream = STREAM_STACK[-1]
            self.calls[key] = function, *tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, result))
            self.dependencies[key] = self.calls.keys() & stream.dependencies
            stream.dependencies = frozenset({key, *self.dependencies[key]})
        return result

    def sort_calls(self):
        """A topological order that prefers the latest call."""
        ordered = {}
        while pending := [key for key in self.calls if key not in ordered]:
            ordered[next(key for key in reversed(pending) if self.dependencies[key] <= ordered.keys())] = None
        return list(ordered)

    def replay(self):
        self.replay_count += 1
        if self.replay_count == 1:  # the capture has already run the operators
            self.order = self.sort_calls()
            return
        for key in self.order:
            function, args, kwargs, result = self.calls[key]
            with torch.no_grad():
                for output, value in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                    if output is not None:
                        output.copy_(value)


@contextmanager
def use_stream(stream):
    STREAM_STACK.append(stream)
    try:
        yield
    finally:
        STREAM_STACK.pop()


@contextmanager
def capture_graph(graph, pool, stream):
    with use_stream(stream), graph:
        yield
    assert graph.calls.keys() <= stream.dependencies, "a stream has not joined"


def install(monkeypatch):
    fakes = {
        "CUDAGraph": Graph,
        "Stream": Stream,
        "stream": use_stream,
        "graph": capture_graph,
        "graph_pool_handle": object,
        "current_stream": lambda: STREAM_STACK[-1],
        "set_stream": lambda stream: None,
        "set_sync_debug_mode": lambda mode: None,
        "default_generators": (),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch.optim.Adam, "_accelerator_graph_capture_health_check", lambda self: None, raising=False)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")  # oneDNN tensors have no storage
    monkeypatch.setattr(graphs, "is_supported", lambda device: True)
