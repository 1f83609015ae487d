"""Replays an agent's steps as CUDA graphs. A replay runs no Python, so only known code is replayed by default."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from .messages import print_warning
from .protocol import Run
from .sources import is_unedited_run
from .stream_scheduler import distribute_over_streams

STREAM_COUNT = 8
MAX_GRAPH_COUNT = 500  # per step; a history of m targets has m depths in m rotations
type Arguments = tuple[tuple, dict[str, Any]]


def is_supported(device: torch.device) -> bool:
    return device.type == "cuda"


def enable_if_safe(run: Run, step_names: list[str], optimizers: list[torch.optim.Optimizer]) -> None:
    if not (run.args.cudagraphs and is_supported(run.device)):
        return
    if getattr(run.args, "force_cudagraphs", False) or is_unedited_run(run):
        run.callback(GraphManager(run.agent, step_names, optimizers).close)
        return
    upgrade_step = "" if hasattr(run.args, "force_cudagraphs") else " (add force_cudagraphs: bool = False to Args)"
    print_warning(
        f"CUDA graphs disabled: this is not an unedited script of this release. --force-cudagraphs{upgrade_step} is "
        'several times faster; first read "Capture rules" in docs/usage.md'
    )


def flatten_arguments(args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """Equals tree_leaves((args, kwargs)), and is much faster for tensors and networks."""
    leaves: list[Any] = []
    for value in (*args, *kwargs.values()):
        leaves += [value] if isinstance(value, (Tensor, nn.Module)) else tree_leaves(value)
    return leaves


def get_signature(value: Any) -> Any:
    """A graph fixes its tensors' shapes and which networks it runs, so each rotation of a history has its own."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    return value if isinstance(value, int | float | str) else id(value)


@contextmanager
def forbid_synchronization() -> Iterator[None]:
    """Raises in Python before a host read reaches CUDA, where it would invalidate the capture."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class GraphManager:
    """Replaces the agent's named methods, and its named networks' forward passes, with graphed ones."""

    def __init__(self, agent: object, step_names: list[str], optimizers: list[torch.optim.Optimizer]) -> None:
        self.optimizers = optimizers
        self.capture_stream = torch.cuda.Stream()
        self.operator_streams = [torch.cuda.Stream() for _ in range(STREAM_COUNT)]
        self.is_enabled = True  # False after close, and inside a step, of which a nested step is only a part
        self.steps: list[GraphedStep] = []
        for name in step_names:
            if isinstance(step := getattr(agent, name), nn.Module):
                self.steps.append(GraphedForward(name, step.forward, self))
                step.forward = self.steps[-1]
            else:
                self.steps.append(GraphedStep(name, step, self))
                setattr(agent, name, self.steps[-1])

    @contextmanager
    def run_on_streams(self, capture: AbstractContextManager | None = None) -> Iterator[None]:
        self.capture_stream.wait_stream(torch.cuda.current_stream())
        self.is_enabled = False
        with capture or torch.cuda.stream(self.capture_stream), distribute_over_streams(self.operator_streams):
            yield
        self.is_enabled = True
        torch.cuda.current_stream().wait_stream(self.capture_stream)

    @contextmanager
    def mark_optimizers_capturable(self) -> Iterator[None]:
        """A fused optimizer can be captured as it is, but torch requires the flag then, and warns of it otherwise."""
        groups = [group for x in self.optimizers for group in x.param_groups if group.get("capturable") is False]
        fused_groups = [group for group in groups if group.get("fused")]
        for group in fused_groups:
            group["capturable"] = True
        try:
            yield
        finally:
            for group in fused_groups:
                group["capturable"] = False

    def close(self) -> None:
        """Discards all graphs at once, since one may write to another's gradients."""
        self.is_enabled = False
        for step in self.steps:
            step.graphs.clear()


class Graph:
    """A step with one signature. It is warmed up, and then captured, on the same streams."""

    def __init__(self, method: Callable[..., Any], manager: GraphManager) -> None:
        self.method = method
        self.manager = manager
        self.cuda_graph: torch.cuda.CUDAGraph | None = None
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self.output_spec: Any = None

    def warm_up(self, arguments: Arguments) -> Any:
        args, kwargs = tree_map_only(Tensor, Tensor.clone, arguments)  # a replay's strides, and so its rounding
        with self.manager.run_on_streams():
            return self.method(*args, **kwargs)

    def capture(self, arguments: Arguments, pool: Any) -> None:
        args, kwargs = tree_map_only(Tensor, Tensor.clone, arguments)
        self.cuda_graph = torch.cuda.CUDAGraph()
        self.inputs = tree_leaves((args, kwargs))
        capture = torch.cuda.graph(self.cuda_graph, pool, self.manager.capture_stream)
        with self.manager.mark_optimizers_capturable(), self.manager.run_on_streams(capture), forbid_synchronization():
            outputs = self.method(*args, **kwargs)
        self.outputs, self.output_spec = tree_flatten(outputs)

    def replay(self, leaves: list[Any]) -> Any:
        assert self.cuda_graph
        for static_input, value in zip(self.inputs, leaves, strict=True):
            if isinstance(value, Tensor):
                static_input.copy_(value)
        self.cuda_graph.replay()
        return self.output_spec.unflatten([x.clone() if isinstance(x, Tensor) else x for x in self.outputs])


class GraphedStep:
    """The first call with a signature is the warm-up, the second is captured, and it and the rest are replayed."""

    def __init__(self, name: str, method: Callable[..., Any], manager: GraphManager) -> None:
        self.name = name
        self.method = method
        self.manager = manager
        self.pool = torch.cuda.graph_pool_handle()  # its graphs never run at once, so they share their memory
        self.graphs: dict[Any, Graph] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.manager.is_enabled:
            return self.method(*args, **kwargs)
        leaves = flatten_arguments(args, kwargs)
        signature = (*map(get_signature, leaves), *kwargs)
        graph = self.graphs.get(signature)
        if graph is None:
            if len(self.graphs) == MAX_GRAPH_COUNT:
                return self.fall_back_to_eager(f"has over {MAX_GRAPH_COUNT} distinct arguments", args, kwargs)
            self.graphs[signature] = Graph(self.method, self.manager)
            return self.graphs[signature].warm_up((args, kwargs))
        if graph.cuda_graph is None:
            try:
                with recover_from_failed_capture():
                    graph.capture((args, kwargs), self.pool)
            except Exception as error:
                return self.fall_back_to_eager(f"cannot be captured: {error!r:.300}", args, kwargs)
        return graph.replay(leaves)

    def fall_back_to_eager(self, reason: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        print_warning(f"CUDA graphs disabled: {self.name} {reason}")
        self.manager.close()
        return self.method(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.method, memo)  # a copy of a network must run its own weights


class GraphedForward(GraphedStep):
    """A network's forward pass, replayed only where no gradient is recorded."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.method(*args, **kwargs) if torch.is_grad_enabled() else super().__call__(*args, **kwargs)


@contextmanager
def recover_from_failed_capture() -> Iterator[None]:
    """A capture that CUDA invalidates leaves its stream current, and the generator in capture mode."""
    stream = torch.cuda.current_stream()
    try:
        yield
    except Exception:
        torch.cuda.set_stream(stream)
        for generator in torch.cuda.default_generators:
            generator.graphsafe_set_state(generator.clone_state())
        raise
