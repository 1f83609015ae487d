"""CUDA graphs, on a CPU implementation of their contract and, where there is one, on a GPU (pytest -m gpu)."""

import copy
import functools
import random
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import fake_cuda
import pytest
import torch
from helpers import (
    ALL,
    RAA,
    assert_same_results,
    assert_same_run,
    get_weights,
    is_identical,
    make_agent,
    make_command,
    make_test_flags,
    parametrize_scripts,
    read_metric,
    read_model,
    read_warnings,
    run_main,
    run_process,
    train,
    train_in_stages,
)
from script_copies import extend_agent, make_copy, make_released_copy
from torch.testing import assert_close

import raa_td3_continuous as raa
from raa_utils import graphs, sources
from raa_utils.checkpoint import rng
from raa_utils.checkpoint.serialize import Serializer

GPU_MARKS = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
SHORT_RUN = {"learning_starts": 160, "total_timesteps": 200}


def requires_gpu(test):
    return GPU_MARKS[0](GPU_MARKS[1](test))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU_MARKS)])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    if request.param == "cpu":
        fake_cuda.install(monkeypatch)
    return torch.device(request.param)


@pytest.fixture
def replays(device, monkeypatch):
    """A list that grows by one with each replay."""
    calls = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(replay(graph)))
    return calls


def train_on(device, script, run_directory, **flags):
    return train(script, run_directory, cuda=device.type == "cuda", **SHORT_RUN | flags)


def make_fast_target_agent(script, device="cpu", **flags):
    """An agent that updates its targets on every second update."""
    if not hasattr(script.Args, "tau"):
        flags |= {"train_frequency": 1, "target_network_frequency": 2}
    return make_agent(script, device, **flags)


def run_updates(agent):
    """Acts and updates across target updates and three restarts, so that every depth is captured and replayed."""
    outputs = []
    for step in range(1, 41):
        if hasattr(agent, "restart") and step % 5 == 0:
            agent.restart.previous_residual_sum = -1.0 if step < 20 else torch.inf
        agent.update(step)
        action = agent.act(agent.buffer.sample(1, "cpu").obs[0].numpy())
        outputs.append({name: float(value) for name, value in agent.metrics.items()} | {"act": torch.tensor(action)})
    assert not hasattr(agent, "restart") or agent.restart.restarts == 3
    return outputs, get_weights(agent)


def enable_graphs(script, agent):
    optimizers = [x for x in vars(agent).values() if isinstance(x, torch.optim.Optimizer)]
    return graphs.GraphManager(agent, script.GRAPHED_STEPS, optimizers)


def assert_graphs_match_eager(script, device):
    expected = run_updates(make_fast_target_agent(script, device))
    agent = make_fast_target_agent(script, device)
    rng_states = rng.get_global_states(device)
    manager = enable_graphs(script, agent)
    rng.set_global_states(rng_states, device)
    tolerance = 1e-4 if device.type == "cuda" else 0
    assert_close(run_updates(agent), expected, rtol=tolerance, atol=tolerance)
    return manager


@parametrize_scripts(ALL)
def test_updates_never_read_a_value_on_the_host(script, monkeypatch):
    monkeypatch.setitem(torch.optim.Adam._init_group.__globals__, "_device_dtype_check_for_fused", lambda p: None)
    agent = make_fast_target_agent(script, "meta", **({"restart_period": 0} if script in RAA else {}))
    for step in range(1, 7):
        agent.update(step)  # reading a meta tensor raises
    assert agent.metrics["losses/q_values"].is_meta


@parametrize_scripts(ALL)
def test_graphed_training_matches_eager_training(script, device):
    manager = assert_graphs_match_eager(script, device)
    assert all(any(graph.cuda_graph for graph in step.graphs.values()) for step in manager.steps)


def test_target_networks_are_evaluated_concurrently(monkeypatch):
    fake_cuda.install(monkeypatch)
    agent = make_fast_target_agent(raa)
    enable_graphs(raa, agent)
    run_updates(agent)
    captured = [graph.cuda_graph for graph in agent.compute_targets.graphs.values() if graph.cuda_graph]
    path_lengths = {}
    for call, dependencies in max(captured, key=lambda graph: len(graph.calls)).dependencies.items():
        path_lengths[call] = 1 + max((path_lengths[x] for x in dependencies), default=0)
    assert max(path_lengths.values()) < 0.6 * len(path_lengths)


OPERATORS = [
    lambda a, b, c: (a * b).sin(),
    lambda a, b, c: a.add_(b.cos()),
    lambda a, b, c: torch.lerp(a, b, 0.3, out=c),
    lambda a, b, c: (a[1:].neg_(), a)[1],
    lambda a, b, c: torch.batch_norm(torch.stack([a, a.cos()]), None, None, b, c.abs(), True, 0.5, 1.0, True)[0] + 0,
]


@pytest.mark.parametrize("seed", range(10))
def test_streams_keep_the_order_of_operators_that_share_memory(seed, device):
    def run_random_program(inputs):
        generator = random.Random(seed)
        tensors = [x.clone() for x in inputs]
        for _ in range(30):
            tensors.append(generator.choice(OPERATORS)(*generator.sample(tensors, 3)))
        return tensors

    inputs = torch.randn(5, 4, device=device)
    results = []
    for step_names in ([], ["step"]):
        agent = SimpleNamespace(step=run_random_program)
        manager = graphs.GraphManager(agent, step_names, [])
        results.append([agent.step([x + call for x in inputs]) for call in range(4)])
    assert manager.is_enabled
    assert_close(*results, rtol=0, atol=0)


@parametrize_scripts(ALL)
def test_recorded_hash_is_current(script):
    assert sources.SCRIPT_HASHES[script.__name__] == sources.hash_source(Path(script.__file__)), "update sources.py"


@parametrize_scripts(ALL)
@pytest.mark.parametrize("entry_point", ["imported", "command line"])
def test_unedited_script_replays_graphs_by_default(script, entry_point, device, replays, capfd):
    flags = {"cuda": device.type == "cuda", "total_timesteps": 116}
    if entry_point == "imported":
        train(script, "run", **flags)
    else:
        run_main(script, *make_command(script, "run", **flags)[2:])
    assert replays and not read_warnings(capfd)


def test_no_cudagraphs_trains_eagerly_without_a_warning(device, replays, capfd):
    train_on(device, raa, "run", cudagraphs=False, force_cudagraphs=True)
    assert not replays and not read_warnings(capfd)


USE_BETA = """
def progressive_target(q, tq, alpha, beta):
    return alpha @ ({beta} * q + (1 - {beta}) * tq)
"""
EDITS_THAT_A_REPLAY_MISSES = {
    "class attribute": dict(
        definitions="class Schedule:\n    beta = 0\n" + USE_BETA.format(beta="Schedule.beta"),
        update="Schedule.beta = step / 250",
    ),
    "closure": dict(
        definitions="get_beta = None\n" + USE_BETA.format(beta="get_beta()"),
        update="globals()['get_beta'] = lambda: step / 250",
    ),
    "slotted dataclass": dict(
        definitions="@dataclass(slots=True)\nclass Schedule:\n    beta: float = 0\nschedule = Schedule()\n"
        + USE_BETA.format(beta="schedule.beta"),
        update="schedule.beta = step / 250",
    ),
    "imported module": dict(
        definitions="import toy_envs\n" + USE_BETA.format(beta="toy_envs.beta"), update="toy_envs.beta = step / 250"
    ),
    "loss attribute": dict(
        definitions="huber = nn.HuberLoss('sum')\nF = SimpleNamespace(mse_loss=lambda a, b, **_: huber(a, b))",
        update="huber.delta = 200 / step",
    ),
    "frozen layer": dict(update="self.critic[0][0].requires_grad_(step < 180)"),
}


@pytest.mark.parametrize("edit", EDITS_THAT_A_REPLAY_MISSES)
def test_edited_copy_matches_no_cudagraphs_by_default(edit, device, tmp_path, capfd):
    mine = extend_agent(raa, **EDITS_THAT_A_REPLAY_MISSES[edit])
    default = train_on(device, mine, tmp_path / "default")
    (line,) = [line for line in read_warnings(capfd) if "CUDA graphs" in line]
    assert "--force-cudagraphs is several times faster" in line and "docs/usage.md" in line
    assert_same_results(default, train_on(device, mine, tmp_path / "eager", cudagraphs=False))
    forced = train_on(device, mine, tmp_path / "forced", force_cudagraphs=True)
    assert not is_identical(read_model(forced), read_model(default))


def wrap_function(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


PATCHES = {
    "subclass": lambda: (raa, "Agent", type("Agent", (raa.Agent,), {"__module__": raa.__name__})),
    "method": lambda: (raa.Agent, "update_actor", wrap_function(raa.Agent.update_actor)),
    "decorated method": lambda: (raa.Agent, "polyak_update", wrap_function(raa.Agent.polyak_update)),
    "function": lambda: (raa, "progressive_target", wrap_function(raa.progressive_target)),
    "network": lambda: (raa.Critics, "forward", wrap_function(raa.Critics.forward)),
    "module": lambda: (raa, "F", SimpleNamespace(mse_loss=torch.nn.functional.mse_loss)),
}


@pytest.mark.parametrize("patch", PATCHES)
def test_patched_script_trains_eagerly(patch, device, replays, monkeypatch, capfd):
    monkeypatch.setattr(*PATCHES[patch]())
    train_on(device, raa, "run")
    assert not replays and "CUDA graphs disabled" in read_warnings(capfd)[0]


def test_args_subclass_or_custom_loop_trains_eagerly(device, capfd):
    @dataclass
    class Args(raa.Args):
        pass

    flags = make_test_flags(raa, cuda=device.type == "cuda", total_timesteps=1)
    raa.train(Args(**flags))
    with raa.Run(raa.Args(**flags)) as run:
        run.start()
    assert ["CUDA graphs disabled" in line for line in read_warnings(capfd)] == [True, True]


def test_copy_of_earlier_release_trains_eagerly_and_is_told_to_add_the_flag(device, replays, capfd):
    mine = make_released_copy(raa)
    train_on(device, mine, "default")
    assert not replays and "add force_cudagraphs: bool = False to Args" in read_warnings(capfd)[0]
    mine.Args.force_cudagraphs = True
    train_on(device, mine, "forced")
    assert replays


CAPTURABLE_EDITS = {
    "layer norm": dict(init="self.policy.insert(1, nn.LayerNorm(400, elementwise_affine=False))"),
    "batch norm": dict(
        definitions="""
        def make_mlp(input_size, output_size, make_mlp=make_mlp):
            mlp = make_mlp(input_size, output_size)
            return mlp.insert(3, nn.BatchNorm1d(300)) if input_size == 4 else mlp
        """
    ),
    "schedule in a tensor": dict(
        init="self.args.beta = torch.zeros((), device=device)", update="self.args.beta.fill_(step / 50)"
    ),
    "retained outputs": dict(
        init="self.losses = []",
        update="self.losses.append(self.metrics.get('losses/qf_loss', 0)); self.metrics['sum'] = sum(self.losses)",
    ),
}


@pytest.mark.parametrize("edit", CAPTURABLE_EDITS)
def test_edit_that_follows_the_capture_rules_matches_eager_training(edit, device):
    assert assert_graphs_match_eager(extend_agent(raa, **CAPTURABLE_EDITS[edit]), device).is_enabled


def test_capture_that_raises_falls_back_to_eager_training(device, capfd):
    mine = make_copy(
        raa,
        """
        class Agent(Agent):
            def update_actor(self, obs):
                if self.critic_optimizer.param_groups[0]["capturable"]:  # true only during a capture
                    raise RuntimeError("unsupported operator")
                return super().update_actor(obs)
        """,
    )
    assert not assert_graphs_match_eager(mine, device).is_enabled
    (line,) = read_warnings(capfd)
    assert "CUDA graphs disabled: update_actor" in line and "unsupported operator" in line


def test_too_many_signatures_fall_back_to_eager_training(device, capfd, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPH_COUNT", 4)
    assert not assert_graphs_match_eager(raa, device).is_enabled
    (line,) = read_warnings(capfd)
    assert "CUDA graphs disabled: compute_targets" in line


@requires_gpu
@pytest.mark.parametrize(
    "expression", ["alpha.mean().item()", "torch.ones(()).to(q.device)", "(torch.cuda.synchronize() or 1)"]
)
def test_capture_that_needs_the_host_falls_back_to_eager_training(expression, tmp_path):
    mine = make_copy(raa, f"def progressive_target(q, tq, alpha, beta):\n    return alpha @ tq + {expression}")
    result = run_process(make_command(mine, "forced", cuda=True, force_cudagraphs=True))  # it may corrupt its process
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("compute_targets cannot be captured") == 1
    expected = read_metric(train(mine, tmp_path / "eager", cuda=True, cudagraphs=False), "losses/q_values")
    assert read_metric(tmp_path / "forced", "losses/q_values") == pytest.approx(expected, rel=0.02)


def test_graphed_agent_is_serialized_whole_and_its_networks_can_be_copied(device):
    agent = make_fast_target_agent(raa, device)
    enable_graphs(raa, agent)
    run_updates(agent)
    serializer = Serializer(agent.device, agent.args)
    serializer.serialize(agent)
    assert not serializer.unsupported_paths
    policy_copy = copy.deepcopy(agent.policy)
    obs = torch.ones(1, 3, device=device)
    with torch.no_grad():
        action, mirrored_action = agent.policy(obs), agent.policy(-obs)
        policy_copy[0].weight.neg_()
        assert torch.equal(policy_copy(obs), mirrored_action) and not torch.equal(action, mirrored_action)


@requires_gpu
@parametrize_scripts(ALL)
def test_gpu_run_resumes_bit_for_bit_and_is_unchanged_by_evaluation(script, tmp_path, capfd):
    uninterrupted = train(script, tmp_path / "uninterrupted", cuda=True, total_timesteps=300, eval_frequency=150)
    resumed = train_in_stages(script, tmp_path / "resumed", [163, 300], cuda=True, eval_frequency=150)
    assert_same_run(uninterrupted, resumed)
    unevaluated = train(script, tmp_path / "unevaluated", cuda=True, total_timesteps=300)
    assert is_identical(read_model(unevaluated), read_model(uninterrupted))
    assert not [line for line in read_warnings(capfd) if "graphs" in line or "initial value" in line]


@requires_gpu
@parametrize_scripts(ALL)
def test_run_moves_between_cpu_and_cuda(script, tmp_path):
    model = None
    for steps, cuda, cudagraphs in [(137, False, False), (237, True, True), (337, True, False), (437, False, False)]:
        train(script, tmp_path, total_timesteps=steps, cuda=cuda, cudagraphs=cudagraphs)
        assert model is None or not is_identical(model, read_model(tmp_path))
        model = read_model(tmp_path)
    assert list(read_metric(tmp_path, "losses/q_values")) == [200, 300, 400]
