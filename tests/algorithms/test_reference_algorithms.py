"""Each script's Agent.update against the paper's algorithms in reference_agents.py."""

import numpy as np
import pytest
import torch
from helpers import ALL, RAA, TD3, make_agent, parametrize_scripts
from reference_agents import Algorithm1, Algorithm2, copy_weights


def copy_networks(script, agent):
    networks = [agent.policy, agent.critic, agent.target_policy] if script in TD3 else [agent.policy]
    networks += agent.history if script in RAA else [agent.target]
    return [copy_weights(network.parameters()) for network in networks]


def compute_distance(a, b):
    return torch.cat([(x - y).detach().flatten() for x, y in zip(a, b, strict=True)]).norm()


def assert_matches_reference(script, **flags):
    if script in TD3:  # a large tau, so that the targets in the history differ
        flags |= dict(tau=0.3, policy_frequency=3, policy_noise=0.4, noise_clip=0.6, learning_rate=3e-4)
    else:
        flags |= dict(train_frequency=2, target_network_frequency=7, batch_size=3, learning_rate=5e-4)
    if script in RAA:  # a sample of two minibatches and a remainder
        flags |= dict(lam=0.02, beta=0.3, restart_period=4, raa_batch_size=19 if script in TD3 else 7)
    agent = make_agent(script, gamma=0.9, **flags)
    draws = []

    def record_sample(*args, sample=agent.buffer.sample):
        draws.append((sample(*args), torch.Generator().set_state(torch.get_rng_state())))
        return draws[-1][0]

    agent.buffer.sample = record_sample
    reference = (Algorithm2 if script in TD3 else Algorithm1)(agent, draws)
    initial_networks = copy_networks(script, agent)
    for step in range(2, 30 if script in TD3 else 44):
        agent.update(step)
        reference.update(step)
        assert not draws, "the script drew a sample while the previous one had minibatches left"
        expected = reference.metrics
        if script in RAA:
            expected |= {"raa/residual": reference.residual, "raa/restarts": reference.restart_count}
            expected |= {"raa/alpha_newest": reference.alpha[-1], "raa/alpha_norm": np.linalg.norm(reference.alpha)}
        logged = {name: float(agent.metrics[name]) for name in expected}
        assert logged == pytest.approx(expected, rel=1e-3, abs=1e-5), f"step {step}"
    networks = zip(initial_networks, copy_networks(script, agent), reference.get_networks(), strict=True)
    for initial, actual, expected in networks:
        assert compute_distance(actual, expected) < 0.01 * compute_distance(initial, expected)
    assert script not in RAA or reference.restart_count > 0


@parametrize_scripts(ALL)
def test_update_matches_reference_across_target_updates_and_restarts(script):
    assert_matches_reference(script)


@parametrize_scripts(RAA)
def test_update_matches_reference_without_sample_sharing(script):
    assert_matches_reference(script, share_sample=False)
