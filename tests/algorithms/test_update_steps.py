"""The steps of an update, on worked examples. test_reference_algorithms.py checks the whole update."""

import pytest
import torch
from helpers import (
    BASELINE,
    DQN,
    RAA,
    TD3,
    get_weights,
    is_identical,
    make_agent,
    parametrize_scripts,
    read_metric,
    read_rows,
    resume_agent,
    train,
)
from torch.testing import assert_close

import dqn_atari


def compute_targets(script, agent, networks, batch):
    agent.target = networks[-1]
    return agent.compute_targets(batch, networks) if script in RAA else agent.compute_targets(batch)


def compute_example_targets(script, depth=1):
    """Target i has Q(s, a) = i * s and V(s') = i * s'. The second transition is terminal."""
    agent = make_agent(script, gamma=0.5, **({"beta": 0.25, "lam": 0.0} if script in RAA else {}))
    states = torch.tensor([[1.0, 1.0], [4.0, 8.0]])
    if script in TD3:  # the smaller critic is the first for one transition, and the second for the other
        networks = [lambda s, a, i=i: i * s[:, 0] + torch.eye(2) for i in (7, 1, 2)]
        obs, next_obs = states[..., None].repeat(1, 1, 3)
        action = torch.zeros(2, 1)
    else:  # s is a pixel; action 1 is taken, and is the best
        networks = [lambda s, i=i: i * 255 * s[:, 0, 0, :1] - torch.tensor([5, 0, 1]) for i in (7, 1, 2)]
        obs, next_obs = states.byte().view(2, 2, 1, 1, 1).expand(2, 2, 4, 84, 84)
        action = torch.ones(2, 1).long()
    batch = script.Batch(obs, action, torch.tensor([1.0, 3.0]), next_obs, terminated=torch.tensor([0.0, 1.0]))
    return compute_targets(script, agent, networks[-depth:], batch)


@parametrize_scripts(BASELINE.values())
def test_baseline_target_matches_worked_example(script):
    assert_close(compute_example_targets(script), torch.tensor([1 + 0.5 * 8, 3]))


@parametrize_scripts(RAA)
def test_raa_target_matches_worked_example(script):
    # q = [[1, 1], [2, 2]] and tq = [[3, 3], [5, 3]], so the residuals are [[2, 2], [3, 1]] and alpha is [1, 0].
    y, residual, metrics = compute_example_targets(script, depth=2)
    assert_close([y, residual], [torch.tensor([2.5, 2.5]), torch.tensor(5.0)])
    # The newest target alone gives [4.25, 2.75], so the target shift is |[1.75, 0.25]| / |[3, 1]|.
    assert_close([*map(float, metrics.values())], [0.0, 1.0, 5.0, (3.125 / 10) ** 0.5], atol=1e-5, rtol=0)
    assert_close(compute_example_targets(script, depth=1)[0], torch.tensor([4.25, 2.75]))


@parametrize_scripts(TD3)
def test_target_action_noise_is_independent_by_row_and_clipped(script):
    agent = make_agent(script)
    agent.target_policy = lambda obs: torch.tensor([[0.0], [0.9]]).repeat(2000, 1)
    actions = []
    networks = [lambda obs, action: actions.append(action) or torch.zeros(2, 4000)]
    compute_targets(script, agent, networks, agent.buffer.sample(4000, "cpu"))
    centered, near_bound = actions[-1].view(-1, 2).T
    statistics = [centered.std(), centered.min(), centered.max(), near_bound.max()]
    assert statistics == pytest.approx([0.2, -0.5, 0.5, 1], abs=0.01)


@parametrize_scripts(RAA)
def test_training_does_not_depend_on_the_metrics_dict(script):
    results = []
    for clears_metrics in (False, True):
        agent = make_agent(script)
        for step in range(1, 25):
            agent.update(step)
            if clears_metrics:
                agent.metrics.clear()
        results.append([get_weights(agent), vars(agent.restart)])
    assert is_identical(*results)


def test_fused_rmsprop_matches_torch_rmsprop():
    actual = torch.nn.Parameter(torch.ones(50))
    expected = torch.nn.Parameter(torch.ones(50))
    optimizers = dqn_atari.make_fused_rmsprop([actual], 0.1), torch.optim.RMSprop([expected], 0.1, alpha=0.95, eps=0.01)
    for _ in range(30):
        actual.grad = expected.grad = torch.randn(50) * torch.logspace(-4, 1, 50)
        for optimizer in optimizers:
            optimizer.step()
        assert_close(actual, expected)


@parametrize_scripts(DQN)
def test_target_period_need_not_be_a_multiple_of_train_frequency(script):
    agent = make_agent(script, target_network_frequency=501, train_frequency=400)
    update_steps = []
    for step in range(1, 1600):
        agent.update_target_networks = lambda step=step: update_steps.append(step)
        agent.update(step)
    assert update_steps == [501, 1002, 1503]


@parametrize_scripts(RAA)
def test_m_1_and_beta_0_equal_the_baseline_bit_for_bit(script, tmp_path):
    size = script.Args.batch_size
    raa_run = train(script, tmp_path / "raa", m=1, beta=0.0, raa_batch_size=size, batch_size=size)
    baseline_run = train(BASELINE[script], tmp_path / "baseline", batch_size=size)
    assert any(name.startswith("losses/") for _, name, _ in read_rows(baseline_run))
    assert [row for row in read_rows(raa_run) if not row[1].startswith("raa/")] == read_rows(baseline_run)
    expected_weights = get_weights(resume_agent(BASELINE[script], baseline_run))
    assert is_identical(get_weights(resume_agent(script, raa_run)), expected_weights)
    assert read_metric(raa_run, "raa/target_shift") == {200: 0}
