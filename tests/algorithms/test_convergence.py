"""Each script's real update reaches a known optimum."""

import numpy as np
import pytest
import torch
import toy_envs
from helpers import DQN, RAA, TD3, make_agent, parametrize_scripts, resume_agent, train


def train_agent(script, run_directory, **flags):
    flags |= {"buffer_size": 1000, "batch_size": 32} | ({"raa_batch_size": 64} if script in RAA else {})
    return resume_agent(script, train(script, run_directory, **flags))


@parametrize_scripts(TD3)
def test_td3_finds_the_best_action_in_asymmetric_bounds(script, tmp_path):
    agent = train_agent(script, tmp_path, env_id="Asymmetric-v0", learning_starts=500, total_timesteps=1000, tau=0.1)
    low, high = toy_envs.ASYMMETRIC_BOX.low, toy_envs.ASYMMETRIC_BOX.high
    best = 2 * (toy_envs.BEST_ACTION - low) / (high - low) - 1
    assert agent.act(np.float32([0])) == pytest.approx(best, abs=0.15)


@parametrize_scripts(TD3)
def test_td3_bootstraps_through_a_time_limit(script, tmp_path):
    agent = train_agent(script, tmp_path, env_id="Constant-v0", gamma=0.9, tau=0.5, total_timesteps=800)
    obs = torch.ones(1, 1)
    assert agent.critic(obs, agent.policy(obs)).flatten().tolist() == pytest.approx([10, 10], abs=0.5)


@parametrize_scripts(DQN)
def test_dqn_converges_to_q_star_of_a_chain_drawn_as_frames(script):
    flags = {"raa_batch_size": 16, "restart_period": 100} if script in RAA else {}
    agent = make_agent(script, gamma=0.5, train_frequency=1, target_network_frequency=15, batch_size=8, **flags)
    agent.buffer = script.ReplayBuffer(100)
    first, second = np.zeros((2, 4, 84, 84), np.uint8)
    first[..., :42] = second[-1, :, 42:] = second[:-1, :, :42] = 255
    for action, reward in [(0, 1), (1, -1)]:  # action 0 advances, and pays 1 at the end; action 1 terminates with -1
        agent.buffer.add(first, 1, -1, second, terminated=True)
        agent.buffer.add(first, 0, 0, second, terminated=False)
        agent.buffer.add(second, action, reward, np.roll(second, -1, axis=0), terminated=True)
    for step in range(1, 300):
        agent.optimizer.param_groups[0]["lr"] = 2.5e-4 * (1 - step / 300)  # or RMSprop oscillates around Q*
        agent.update(step)
    q = agent.policy(script.normalize_frames(torch.from_numpy(np.stack([first, second]))))
    assert q[:, :2].flatten().tolist() == pytest.approx([0.5, -1, 1, -1], abs=0.05)
