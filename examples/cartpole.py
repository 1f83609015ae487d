"""RAA added to your own agent: a small DQN for discrete actions and flat observations.

The lines marked RAA are all that the method adds. With --m 1 --beta 0 --raa-batch-size 64 this is plain DQN.

Run: python examples/cartpole.py --env-id CartPole-v1
"""

import copy
import hashlib
import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1]))
from raa_td3_continuous import AdaptiveRestart, anderson_coefficients, progressive_target  # RAA

FINAL_EPSILON = 0.05
LOG_INTERVAL = 100  # steps
EVAL_EPISODES = 10
MAX_EVAL_EPISODE_STEPS = 27_000  # Atari's limit, for an environment that registers none


@dataclass
class Args:
    env_id: str = "CartPole-v1"  # a Gymnasium id with discrete actions
    seed: int = 1  # seeds the network, the sampling and the environments
    run_dir: str | None = None  # the directory to write; by default a new one in runs/
    total_timesteps: int = 40_000  # environment steps
    learning_starts: int = 1_000  # steps before the first update
    exploration_steps: int = 8_000  # steps over which epsilon falls from 1 to 0.05
    learning_rate: float = 1e-3  # Adam's step size
    batch_size: int = 64  # transitions per update
    gamma: float = 0.99  # discount per step
    huber: bool = False  # the Huber loss, as on Atari, instead of the squared error
    train_frequency: int = 4  # steps between updates
    target_network_frequency: int = 1_000  # steps between target updates
    eval_frequency: int = 4_000  # steps between evaluations of 10 greedy episodes; 0: never

    m: int = 5  # RAA: target networks in the history
    lam: float = 0.1  # RAA: regularization; 1e9 gives uniform weights
    beta: float = 0.05  # RAA: weight of Q_i in the progressive update
    raa_batch_size: int = 256  # RAA: transitions on which alpha is solved
    restart_period: int = 625  # RAA: updates between checks for a restart; 2.5 target periods, as on Atari


class Batch(NamedTuple):
    obs: Tensor  # [N, obs_size]
    action: Tensor  # [N, 1]
    reward: Tensor  # [N]
    next_obs: Tensor  # [N, obs_size]
    terminated: Tensor  # [N]


class ReplayBuffer:
    """Keeps every transition of the run."""

    def __init__(self, capacity: int, obs_size: int) -> None:
        self.widths = [obs_size, obs_size, 1, 1, 1]
        self.rows = torch.zeros(capacity, sum(self.widths))
        self.transition_count = 0

    def add(self, obs: np.ndarray, action: int, reward: Any, next_obs: np.ndarray, terminated: bool) -> None:
        row = np.concatenate([obs, next_obs, [action, reward, terminated]])
        self.rows[self.transition_count] = torch.from_numpy(row)
        self.transition_count += 1

    def sample(self, size: int) -> Batch:
        rows = self.rows[torch.randint(self.transition_count, (size,))]
        obs, next_obs, action, reward, terminated = rows.split(self.widths, dim=1)
        return Batch(obs, action.long(), reward[:, 0], next_obs, terminated[:, 0])


class Agent:
    def __init__(self, env: gym.Env, args: Args) -> None:
        self.args = args
        obs_size = gym.spaces.flatdim(env.observation_space)
        self.action_count = gym.spaces.flatdim(env.action_space)
        self.buffer = ReplayBuffer(args.total_timesteps, obs_size)
        self.q_network = nn.Sequential(
            nn.Linear(obs_size, 64),
            nn.ReLU(),
            nn.Linear(64, 64),
            nn.ReLU(),
            nn.Linear(64, self.action_count),
        )
        self.optimizer = torch.optim.Adam(self.q_network.parameters(), args.learning_rate, fused=True)
        self.history = [copy.deepcopy(self.q_network) for _ in range(args.m)]  # RAA: the targets, oldest first
        self.restart = AdaptiveRestart(args.m, args.restart_period)  # RAA
        self.metrics: dict[str, Tensor | float] = {}  # every entry is logged

    def explore(self, obs: np.ndarray, step: int) -> int:
        epsilon = max(FINAL_EPSILON, 1 - (1 - FINAL_EPSILON) * step / self.args.exploration_steps)
        if np.random.rand() < epsilon:
            return np.random.randint(self.action_count)
        return select_greedy_action(self.q_network, obs)

    def update(self) -> None:
        batch = self.buffer.sample(self.args.raa_batch_size)
        y, residual = self.compute_targets(batch, self.history[-self.restart.depth :])  # RAA
        size = self.args.batch_size  # RAA: the minibatch is a part of the sample
        q = self.q_network(batch.obs[:size]).gather(1, batch.action[:size])[:, 0]
        loss = F.huber_loss(q, y[:size]) if self.args.huber else F.mse_loss(q, y[:size])
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.metrics["losses/td_loss"] = loss.detach()
        self.restart.record(residual)  # RAA
        self.metrics["raa/restarts"] = self.restart.restarts  # RAA

    @torch.no_grad()
    def compute_targets(self, batch: Batch, history: list[nn.Sequential]) -> tuple[Tensor, Tensor]:
        """RAA: the regression target y, [N], and the newest mean squared residual. Plain DQN's y is tq[-1]."""
        q = torch.stack([target(batch.obs).gather(1, batch.action)[:, 0] for target in history])
        next_q = torch.stack([target(batch.next_obs).amax(dim=1) for target in history])
        tq = batch.reward + self.args.gamma * (1 - batch.terminated) * next_q
        alpha = anderson_coefficients(tq - q, self.args.lam)
        y = progressive_target(q, tq, alpha, self.args.beta)
        residual = F.mse_loss(q[-1], tq[-1])
        y_newest = self.args.beta * q[-1] + (1 - self.args.beta) * tq[-1]  # y if m were 1
        self.metrics |= {
            "raa/alpha_newest": alpha[-1],
            "raa/alpha_norm": alpha.norm(),
            "raa/residual": residual,
            "raa/target_shift": y.dist(y_newest) / tq[-1].dist(q[-1]),
        }
        return y, residual

    def update_target_networks(self) -> None:
        self.history = [*self.history[1:], copy.deepcopy(self.q_network)]  # RAA: plain DQN keeps only the newest


@torch.no_grad()
def select_greedy_action(network: nn.Module, obs: np.ndarray) -> int:
    return int(network(torch.as_tensor(obs, dtype=torch.float32)).argmax())


def train(args: Args) -> Path:
    """Trains, and returns the run directory."""
    validate_args(args)
    torch.manual_seed(args.seed)
    np.random.seed(args.seed)
    torch.set_num_threads(1)
    env = make_env(args.env_id, args.seed)
    agent = Agent(env, args)
    run_directory = create_run_directory(args)
    timer_start = time.monotonic()
    obs, _ = env.reset()
    for step in range(1, args.total_timesteps + 1):
        action = agent.explore(obs, step)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        agent.buffer.add(obs, action, reward, next_obs, terminated)
        obs = env.reset()[0] if terminated or truncated else next_obs
        if step > args.learning_starts and step % args.train_frequency == 0:
            agent.update()
        if step % args.target_network_frequency == 0:
            agent.update_target_networks()

        if step % LOG_INTERVAL == 0:
            speed = LOG_INTERVAL / (time.monotonic() - timer_start)
            log_metrics(run_directory, step, agent.metrics | {"charts/SPS": speed})
            timer_start = time.monotonic()
        if args.eval_frequency and step % args.eval_frequency == 0:
            score = evaluate(agent.q_network, make_env(args.env_id, args.seed + step))
            log_metrics(run_directory, step, {"eval/episodic_return": score})
            print(f"Step {step:,}: evaluation return {score:.5g}", flush=True)
            timer_start = time.monotonic()
    return run_directory


# The algorithm ends here. Below are the environment, evaluation, logging and the command line.


def make_env(env_id: str, seed: int) -> gym.Env:
    try:
        env: gym.Env = gym.wrappers.FlattenObservation(gym.make(env_id))
    except (gym.error.Error, ImportError) as error:
        sys.exit(f"--env-id {env_id}: {error}")
    if not isinstance(space := env.action_space, gym.spaces.Discrete):
        sys.exit(f"--env-id {env_id}: DQN needs discrete actions; for continuous ones use td3_continuous.py")
    env = gym.wrappers.TransformAction(env, lambda action: space.start + action, gym.spaces.Discrete(space.n))
    env.reset(seed=seed)
    return env


def evaluate(network: nn.Module, env: gym.Env) -> float:
    """The greedy policy's mean return."""
    reward_sum = 0.0
    for _ in range(EVAL_EPISODES):
        obs, _ = env.reset()
        for _ in range(MAX_EVAL_EPISODE_STEPS):
            obs, reward, terminated, truncated, _ = env.step(select_greedy_action(network, obs))
            reward_sum += float(reward)
            if terminated or truncated:
                break
    return reward_sum / EVAL_EPISODES


def create_run_directory(args: Args) -> Path:
    """Writes config.json and the header of metrics.csv, the only files that sweep.py and plot.py need."""
    script = Path(__file__)
    run_directory = Path(args.run_dir or f"runs/{script.stem}__{args.seed}__{time.time_ns()}")
    config = {
        "script": script.stem,
        "source": hashlib.sha256(script.read_text("utf-8").encode()).hexdigest()[:12],
        "flags": vars(args),
        "versions": {package.__name__: package.__version__ for package in (torch, np, gym)},
    }
    config_text = json.dumps(config, indent=2)
    config_path = run_directory / "config.json"
    metrics_path = run_directory / "metrics.csv"
    is_same_run = config_path.exists() and config_path.read_text() == config_text  # restarts from step 0
    if metrics_path.exists() and not is_same_run:
        sys.exit(f"--run-dir {run_directory} holds another run")
    run_directory.mkdir(parents=True, exist_ok=True)
    config_path.write_text(config_text)
    metrics_path.write_text("global_step,metric,value\n")
    print(f"Training in {run_directory}")
    return run_directory


def log_metrics(run_directory: Path, step: int, metrics: dict[str, Any]) -> None:
    with open(run_directory / "metrics.csv", "a") as file:
        file.writelines(f"{step},{name},{float(value):.9g}\n" for name, value in metrics.items())


def validate_args(args: Args) -> None:
    if not (args.m >= 1 and args.lam >= 0 and 0 <= args.beta < 1 and args.raa_batch_size >= args.batch_size >= 1):
        sys.exit("RAA needs --m >= 1, --lam >= 0, --beta in [0, 1), and --raa-batch-size >= --batch-size >= 1")
    if min(args.total_timesteps, args.exploration_steps, args.train_frequency, args.target_network_frequency) < 1:
        sys.exit("--total-timesteps, --exploration-steps, --train-frequency and --target-network-frequency must be > 0")


if __name__ == "__main__":
    train(tyro.cli(Args, description=__doc__))
