"""RAA added to Stable-Baselines3's TD3, as a subclass.

The lines marked RAA differ from TD3.train. With m=1, beta=0 and raa_batch_size=batch_size, RAATD3 is TD3.

Run: python examples/sb3_raa_td3.py --env-id Pendulum-v1 --total-timesteps 10000
"""

import copy
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from stable_baselines3 import TD3
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.utils import polyak_update
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1]))
from raa_td3_continuous import AdaptiveRestart, anderson_coefficients, progressive_target

EVAL_EPISODES = 10
EXPLORATION_NOISE = 0.1  # s.d., in half action ranges


class RAATD3(TD3):
    """Takes TD3's arguments and the RAA flags of raa_td3_continuous.py. Dict observations are not supported."""

    def __init__(
        self,
        *args: Any,
        m: int = 5,
        lam: float = 0.001,
        beta: float = 0.1,
        raa_batch_size: int = 400,
        restart_period: int = 5_000,
        **kwargs: Any,
    ) -> None:
        self.m = m
        self.lam = lam
        self.beta = beta
        self.raa_batch_size = raa_batch_size
        self.restart = AdaptiveRestart(m, restart_period)
        super().__init__(*args, **kwargs)
        if not (m >= 1 and lam >= 0 and 0 <= beta < 1 and raa_batch_size >= self.batch_size):
            raise ValueError("RAA needs m >= 1, lam >= 0, beta in [0, 1), and raa_batch_size >= batch_size")

    def _setup_model(self) -> None:
        super()._setup_model()
        older_targets = [copy.deepcopy(self.critic_target) for _ in range(self.m - 1)]
        self.history = nn.ModuleList([*older_targets, self.critic_target])  # oldest first

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "history"], variables

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        assert self.replay_buffer is not None
        self.policy.set_training_mode(True)
        self._update_learning_rate([self.actor.optimizer, self.critic.optimizer])
        for _ in range(gradient_steps):
            self._n_updates += 1
            sample = self.replay_buffer.sample(self.raa_batch_size, env=self._vec_normalize_env)  # RAA
            y, residual = self.compute_targets(sample)  # RAA
            obs = sample.observations[:batch_size]  # RAA: the minibatch is a part of the sample
            self.update_critic(obs, sample.actions[:batch_size], y[:batch_size])
            self.restart.record(residual)  # RAA
            if self._n_updates % self.policy_delay == 0:
                self.update_actor(obs)
                self.update_target_networks()
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    @torch.no_grad()
    def compute_targets(self, sample: ReplayBufferSamples) -> tuple[Tensor, float]:
        """RAA: the regression target y, [N, 1], and the newest target's mean squared residual."""

        def compute_values(obs: Tensor, action: Tensor) -> Tensor:
            """The smallest critic's values in each target in use, [depth, N]."""
            targets = list(self.history)[-self.restart.depth :]
            return torch.stack([torch.cat(target(obs, action), dim=1).amin(dim=1) for target in targets])

        noise = torch.empty_like(sample.actions).normal_(0, self.target_policy_noise)
        noise = noise.clamp(-self.target_noise_clip, self.target_noise_clip)
        next_action = (self.actor_target(sample.next_observations) + noise).clamp(-1, 1)
        discount = self.gamma if sample.discounts is None else sample.discounts[:, 0]  # set by n_steps
        q = compute_values(sample.observations, sample.actions)
        next_q = compute_values(sample.next_observations, next_action)
        tq = sample.rewards[:, 0] + discount * (1 - sample.dones[:, 0]) * next_q
        alpha = anderson_coefficients(tq - q, self.lam)
        y = progressive_target(q, tq, alpha, self.beta)
        return y[:, None], F.mse_loss(q[-1], tq[-1]).item()

    def update_critic(self, obs: Tensor, action: Tensor, y: Tensor) -> None:
        loss = torch.stack([F.mse_loss(q, y) for q in self.critic(obs, action)]).sum()
        self.critic.optimizer.zero_grad()
        loss.backward()
        self.critic.optimizer.step()
        self.logger.record_mean("train/critic_loss", loss.item())

    def update_actor(self, obs: Tensor) -> None:
        loss = -self.critic.q1_forward(obs, self.actor(obs)).mean()
        self.actor.optimizer.zero_grad()
        loss.backward()
        self.actor.optimizer.step()
        self.logger.record_mean("train/actor_loss", loss.item())

    def update_target_networks(self) -> None:
        for older, newer in pairwise(self.history):  # RAA: shifts the history
            older.load_state_dict(newer.state_dict())
        polyak_update(self.critic.parameters(), self.critic_target.parameters(), self.tau)
        polyak_update(self.actor.parameters(), self.actor_target.parameters(), self.tau)
        polyak_update(self.critic_batch_norm_stats, self.critic_batch_norm_stats_target, 1.0)
        polyak_update(self.actor_batch_norm_stats, self.actor_batch_norm_stats_target, 1.0)


def main(env_id: str = "Pendulum-v1", total_timesteps: int = 10_000, seed: int = 1) -> None:
    """Trains Stable-Baselines3's TD3 with RAA, and prints the final policy's return.

    Args:
        env_id: a Gymnasium id with bounded continuous actions
        total_timesteps: environment steps
        seed: seeds the networks, the sampling and the environment
    """
    torch.set_num_threads(1)
    try:
        env: gym.Env = gym.wrappers.FlattenObservation(gym.make(env_id))
    except (gym.error.Error, ImportError) as error:
        sys.exit(f"--env-id {env_id}: {error}")
    if not (isinstance(env.action_space, gym.spaces.Box) and env.action_space.is_bounded()):
        sys.exit(f"--env-id {env_id}: TD3 needs bounded continuous actions, not {env.action_space}")
    shape = env.action_space.shape
    noise = NormalActionNoise(np.zeros(shape), np.full(shape, EXPLORATION_NOISE))
    model = RAATD3("MlpPolicy", env, batch_size=100, action_noise=noise, seed=seed, verbose=1)
    model.learn(total_timesteps)
    assert model.env is not None
    mean, std = evaluate_policy(model, model.env, EVAL_EPISODES)
    print(f"Evaluation return {mean:.5g} (s.d. {std:.3g} over {EVAL_EPISODES} episodes)")


if __name__ == "__main__":
    tyro.cli(main)
