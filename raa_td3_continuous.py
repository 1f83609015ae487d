"""TD3 with Regularized Anderson Acceleration (Shi et al., 2019, Algorithm 2) for continuous actions.

Both critics regress on a mix of the last m targets, where Q_i is the smaller of the two critics in target i:

    TQ_i  = r + gamma * (1 - terminated) * Q_i(s', target_actor(s') + clipped noise)
    alpha = the weights, summing to 1, that minimize |sum_i alpha_i (TQ_i - Q_i)|^2 + lam mean(Gram) |alpha|^2
    y     = sum_i alpha_i * (beta * Q_i + (1 - beta) * TQ_i)

Run: python raa_td3_continuous.py --env-id HalfCheetah-v4 --lam 0.001
"""

import copy
import json
import math
import os
import re
import shlex
import sys
import time
import uuid
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, NoReturn, Self

import filelock
import gymnasium as gym
import mujoco
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from tqdm import tqdm

Int = Annotated[  # an int flag that also accepts 1e6
    int,
    tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda text: int(number if (number := float(text[0])).is_integer() else text[0]),
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    ),
]


@dataclass
class Args:
    exp_name: str = "raa_td3_continuous"  # names the run's folder
    seed: int = 1  # seeds the networks, the sampling and the environments
    run_dir: str | None = None  # the folder to write, or to resume from; by default a new one in runs/
    cuda: bool = True  # use a GPU if there is one
    cudagraphs: bool = False  # on a GPU, replay acting and updates as CUDA graphs
    torch_deterministic: bool = True  # use cuDNN's deterministic kernels only
    threads: int = 1  # CPU threads for torch
    track: bool = False  # send the config and metrics to Weights & Biases
    wandb_project_name: str = "raa"  # the wandb project
    wandb_entity: str | None = None  # the wandb team or user
    eval_frequency: Int = 10_000  # steps between evaluations; 0: never
    eval_episodes: int = 10  # episodes per evaluation, without noise
    checkpoint_minutes: float = 10  # minutes between checkpoints; 0: after every episode

    env_id: str = "HalfCheetah-v4"  # a gymnasium id with bounded continuous actions, or module:id
    total_timesteps: Int = 1_000_000  # environment steps (K)
    learning_starts: Int = 10_000  # steps of random actions before the first update
    learning_rate: float = 1e-3  # Adam's step size, for the actor and the critics
    buffer_size: Int = 1_000_000  # transitions kept for replay
    batch_size: int = 100  # transitions per update (N)
    gamma: float = 0.99  # discount per step (gamma)
    tau: float = 0.005  # how far the targets move toward the online networks (tau)
    policy_frequency: int = 2  # steps between updates of the actor and the targets (M)
    exploration_noise: float = 0.1  # s.d. of the acting noise, in half action ranges (sigma)
    policy_noise: float = 0.2  # s.d. of the target action's noise, in half action ranges
    noise_clip: float = 0.5  # bound on the target action's noise, in half action ranges

    m: int = 5  # targets in the history (m)
    lam: float = 0.001  # regularization, relative to the mean of the residuals' Gram matrix (lambda)
    beta: float = 0.1  # the share of Q_i itself in the progressive update (beta)
    raa_batch_size: int = 400  # transitions on which alpha is solved (N_A)
    restart_period: Int = 5_000  # updates between checks for a restart (T_r); 0: never
    share_sample: bool = True  # let one sample serve several updates while the targets stand still

    def __post_init__(self) -> None:
        def within(low: float, high: float, *names: str) -> None:
            for name in names:
                if not (low <= (value := getattr(self, name)) <= high and math.isfinite(value)):
                    stop(f"{flag(name)} must be a finite number in [{low}, {high}], not {value}")

        within(0, math.inf, *(name for name, value in vars(self).items() if isinstance(value, int | float)))
        within(0, 2**32, "seed")
        within(1, math.inf, "threads", "eval_episodes", "total_timesteps", "batch_size")
        within(1, math.inf, "buffer_size", "policy_frequency")
        within(0, 1, "gamma", "tau")
        within(1, math.inf, "m")
        within(self.batch_size, math.inf, "raa_batch_size")
        if self.beta >= 1:
            stop(f"--beta must be below 1, or no reward reaches the target; got {self.beta}")


def make_env(env_id: str, seed: int, render_mode: str | None = None) -> gym.Env:
    """The task with flat float32 observations, and flat actions in [-1, 1]."""
    mujoco.set_mju_user_warning(warnings.warn)  # or MuJoCo drops a log file in the working folder
    warnings.filterwarnings("ignore", ".*(is out of date|settotalmass|precision lowered)")  # we choose v4 and float32
    if re.search("^ALE/|NoFrameskip", env_id):
        stop(f"--env-id {env_id}: TD3 needs continuous actions; for Atari use dqn_atari.py")
    try:
        env = gym.make(env_id, render_mode=render_mode) if render_mode else gym.make(env_id)
    except (gym.error.Error, ImportError, ValueError) as error:
        stop(f"--env-id {env_id}: {error}")
    box = env.action_space
    if not (isinstance(box, gym.spaces.Box) and np.issubdtype(box.dtype, np.floating)):
        stop(f"--env-id {env_id}: TD3 needs continuous actions, not {box}; for Atari use dqn_atari.py")
    if not box.is_bounded():
        stop(f"--env-id {env_id}: actions are unbounded; td3_continuous.py needs finite bounds on each")
    middle, half = box.high / 2 + box.low / 2, box.high / 2 - box.low / 2
    env = gym.wrappers.TransformAction(
        env,
        lambda action: (middle + half * action.reshape(box.shape)).clip(box.low, box.high).astype(box.dtype),
        gym.spaces.Box(-1, 1, (box.low.size,)),
    )
    env = gym.wrappers.DtypeObservation(gym.wrappers.FlattenObservation(env), np.float32)
    env = gym.wrappers.RecordEpisodeStatistics(env)
    env.reset(seed=seed)
    return env


def mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, 400),
        nn.ReLU(inplace=True),
        nn.Linear(400, 300),
        nn.ReLU(inplace=True),
        nn.Linear(300, outputs),
    )


class TwinCritic(nn.Module):
    """Two mlps with their weights stacked, so that a layer of both is one batched product."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        layers: list = list(zip(mlp(inputs, 1), mlp(inputs, 1), strict=True))[::2]  # the Linear ones
        self.weights = nn.ParameterList(torch.stack([one.weight, two.weight]) for one, two in layers)
        self.biases = nn.ParameterList(torch.stack([one.bias, two.bias])[..., None] for one, two in layers)

    def forward(self, obs: Tensor, action: Tensor, critics: int = 2) -> Tensor:
        """The values of both critics, or of the first alone, [critics, N]."""
        x = torch.cat([obs, action], dim=1).T.expand(critics, -1, -1)  # a column per transition runs faster than a row
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias[:critics, ...], weight[:critics, ...], x.relu_() if layer else x)
        return x.squeeze(1)


class ReplayBuffer:
    """A ring with one row per transition, so that a sample is one gather."""

    def __init__(self, capacity: int, obs_size: int, action_size: int, device: torch.device) -> None:
        self.widths = [obs_size, action_size, obs_size, 1, 1]
        self.rows = allocate((capacity, sum(self.widths)), torch.float32, device)
        self.added = 0

    def add(self, obs: np.ndarray, action: np.ndarray, reward: float, next_obs: np.ndarray, terminated: bool) -> None:
        row = np.concatenate([obs, action, next_obs, [reward, terminated]], dtype=np.float32)
        self.rows[self.added % len(self.rows)] = torch.from_numpy(row)
        self.added += 1

    def sample(self, size: int) -> tuple[Tensor, ...]:
        index = torch.randint(min(self.added, len(self.rows)), (size,))
        obs, action, next_obs, reward, terminated = self.rows[index].split(self.widths, dim=1)
        return obs, action, reward[:, 0], next_obs, terminated[:, 0]

    def state_dict(self) -> dict[str, Any]:
        return {"rows": to_chunks(self.rows[: self.added]), "added": self.added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from_chunks(self.rows, state["rows"])
        self.added = state["added"]


def anderson_coefficients(residuals: Tensor, lam: float) -> Tensor:
    """The weights alpha that best cancel the residuals, [m, N] -> [m]. They sum to 1 and may be negative."""
    delta = residuals.double()
    delta = delta / delta.abs().max().clamp(min=1e-300)  # alpha is the same at any scale; this one cannot overflow
    gram = delta @ delta.T
    ridge = torch.maximum(lam * gram.mean(), 1e-13 * (1 + gram.trace()))  # the floor keeps a singular gram solvable
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    alpha, _ = torch.linalg.solve_ex(gram / ridge + identity, gram.new_ones(len(gram)))  # Eq. (14)
    return (alpha / alpha.sum()).to(residuals.dtype)


def progressive_target(q: Tensor, tq: Tensor, alpha: Tensor, beta: float) -> Tensor:
    """The regression target y from each target's values and their backups, [m, N] twice -> [N]."""
    return alpha @ (beta * q + (1 - beta) * tq)  # Eq. (17), (19)


class AdaptiveRestart:
    """Narrows the history to the newest target when a period's residuals exceed the last period's (section 4.3.2)."""

    def __init__(self, m: int, period: int) -> None:
        self.m, self.period = m, period
        self.depth = 1  # m_k: how many of the newest targets are in use
        self.updates = self.restarts = 0
        self.best = torch.inf
        self.total: Tensor | float = 0.0

    def record(self, residual: Tensor | float) -> None:
        """Call after each update, with the newest target's mean squared residual."""
        self.updates += 1
        self.depth = min(self.depth + 1, self.m)
        self.total = self.total + residual
        if self.period and self.updates % self.period == 0:
            total, self.total = float(self.total), 0.0
            if total > self.best:
                self.depth, self.best, self.restarts = 1, torch.inf, self.restarts + 1
            else:
                self.best = total


def graphed(method: Callable[..., Any]) -> Callable[..., Any]:
    """Runs an Agent method on its device; with --cudagraphs, as one graph per value of its keyword arguments."""

    def call(agent: "Agent", *tensors: Tensor, **constants: int) -> Any:
        tensors = tuple(tensor.to(agent.device, non_blocking=True) for tensor in tensors)
        key = (method, *constants.values())
        if not agent.cudagraphs or key not in agent.graphs:
            agent.graphs[key] = None  # the first call, a real one, is the warm-up that capture needs
            return method(agent, *tensors, **constants)
        if agent.graphs[key] is None:
            graph, inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in tensors]
            with torch.cuda.graph(graph):
                agent.graphs[key] = graph, inputs, method(agent, *inputs, **constants)
        graph, inputs, outputs = agent.graphs[key]
        for static, tensor in zip(inputs, tensors, strict=True):
            static.copy_(tensor)
        graph.replay()
        return outputs

    return call


@torch.no_grad()
def move(target: nn.Module, source: nn.Module, tau: float) -> None:
    """target = (1 - tau) * target + tau * source, in place."""
    torch._foreach_lerp_(list(target.parameters()), list(source.parameters()), tau)


class Agent:
    def __init__(self, env: gym.Env, args: Args, device: torch.device) -> None:
        self.args, self.device = args, device
        self.cudagraphs = args.cudagraphs and device.type == "cuda"
        self.graphs: dict[tuple, Any] = {}
        self.metrics: dict[str, Tensor | float] = {}
        obs_size, self.action_size = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
        self.buffer = ReplayBuffer(min(args.buffer_size, args.total_timesteps), obs_size, self.action_size, device)
        self.policy = mlp(obs_size, self.action_size).append(nn.Tanh())  # the actor
        self.critic = TwinCritic(obs_size + self.action_size)
        self.target_policy = copy.deepcopy(self.policy)
        self.history = [copy.deepcopy(self.critic) for _ in range(args.m)]  # the targets, oldest first
        self.networks = nn.ModuleList([self.policy, self.critic, self.target_policy, *self.history]).to(device)
        self.restart = AdaptiveRestart(args.m, args.restart_period)
        self.minibatches: list[tuple[Tensor, Tensor, Tensor]] = []  # what is left of the last sample
        self.optimizers = self.actor_optimizer, self.critic_optimizer = [
            torch.optim.Adam(network.parameters(), args.learning_rate, fused=True, capturable=self.cudagraphs)
            for network in (self.policy, self.critic)
        ]

    @graphed
    @torch.no_grad()
    def greedy(self, obs: Tensor) -> Tensor:
        return self.policy(obs)

    def act(self, obs: np.ndarray) -> np.ndarray:
        return self.greedy(torch.from_numpy(obs)).cpu().numpy()

    def explore(self, obs: np.ndarray, step: int) -> np.ndarray:
        if step <= self.args.learning_starts:
            return 2 * torch.rand(self.action_size).numpy() - 1
        return (self.act(obs) + self.args.exploration_noise * torch.randn(self.action_size).numpy()).clip(-1, 1)

    @graphed
    @torch.no_grad()
    def targets(self, noise: Tensor, *sample: Tensor, depth: int) -> tuple[Tensor, dict[str, Tensor]]:
        obs, action, reward, next_obs, terminated = sample
        noise = (self.args.policy_noise * noise).clamp(-self.args.noise_clip, self.args.noise_clip)
        next_action = (self.target_policy(next_obs) + noise).clamp(-1, 1)
        q = torch.stack([target(obs, action).amin(dim=0) for target in self.history[-depth:]])
        next_q = torch.stack([target(next_obs, next_action).amin(dim=0) for target in self.history[-depth:]])
        tq = reward + self.args.gamma * (1 - terminated) * next_q
        alpha = anderson_coefficients(tq - q, self.args.lam)
        return progressive_target(q, tq, alpha, self.args.beta), {
            "raa/alpha_newest": alpha[-1],
            "raa/alpha_norm": alpha.norm(),
            "raa/residual": F.mse_loss(q[-1], tq[-1]),
        }

    @graphed
    def update_critic(self, obs: Tensor, action: Tensor, y: Tensor) -> dict[str, Tensor]:
        q = self.critic(obs, action)
        loss = F.mse_loss(q, y.expand_as(q), reduction="sum") / len(y)  # Eq. (18), for both critics
        self.critic_optimizer.zero_grad()
        loss.backward()
        self.critic_optimizer.step()
        return {"losses/qf_loss": loss.detach() / 2, "losses/q_values": q.detach().mean()}

    @graphed
    def update_actor(self, obs: Tensor) -> dict[str, Tensor]:
        loss = -self.critic(obs, self.policy(obs), critics=1).mean()
        self.actor_optimizer.zero_grad()
        loss.backward(inputs=list(self.policy.parameters()))  # skips the critic's weight gradients
        self.actor_optimizer.step()
        return {"losses/actor_loss": loss.detach()}

    @graphed
    def move_targets(self) -> None:
        move(self.target_policy, self.policy, self.args.tau)
        for older, newer in zip(self.history, self.history[1:], strict=False):
            move(older, newer, 1.0)  # a copy in place: a CUDA graph would not see the list rotate
        move(self.history[-1], self.critic, self.args.tau)

    def minibatch(self) -> tuple[Tensor, ...]:
        """(obs, action, y) for one update. The history scores a sample once; its minibatches then serve in turn."""
        if not self.minibatches:
            sample = self.buffer.sample(self.args.raa_batch_size)
            y, metrics = self.targets(torch.randn(sample[1].shape), *sample, depth=self.restart.depth)
            self.metrics |= metrics
            obs, action, n = sample[0], sample[1], self.args.batch_size
            count = len(y) // n if self.args.share_sample else 1
            self.minibatches = list(zip(obs.split(n), action.split(n), y.split(n), strict=True))[:count]
        return self.minibatches.pop(0)

    def check_restart(self) -> None:
        depth = self.restart.depth
        self.restart.record(self.metrics["raa/residual"])
        self.metrics["raa/restarts"] = self.restart.restarts
        if self.restart.depth != depth:
            self.minibatches.clear()  # other targets scored them

    def update(self, step: int) -> None:
        obs, action, y = self.minibatch()
        self.metrics |= self.update_critic(obs, action, y)
        self.check_restart()
        if step % self.args.policy_frequency == 0:
            self.metrics |= self.update_actor(obs)
            self.move_targets()
            self.minibatches.clear()  # the old targets scored them

    def state_dict(self) -> dict[str, Any]:
        return {
            "networks": self.networks.state_dict(),
            "optimizers": [optimizer.state_dict()["state"] for optimizer in self.optimizers],
            "buffer": self.buffer.state_dict(),
            "metrics": self.metrics,
            "restart": vars(self.restart),
            "minibatches": self.minibatches,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.networks.load_state_dict(state["networks"])
        for optimizer, moments in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})  # keeps this device's settings
        self.buffer.load_state_dict(state["buffer"])
        self.metrics = state["metrics"]
        vars(self.restart).update(state["restart"])
        self.minibatches = state["minibatches"]


@torch.random.fork_rng(devices=[])  # training draws the same numbers with and without evaluation
def evaluate(agent: Agent, env: gym.Env, episodes: int) -> list[float]:
    """Each episode's return. Closes the environment."""
    returns = [0.0] * episodes
    with env:
        for episode in range(episodes):
            obs, _ = env.reset()
            for _ in range(getattr(env.spec, "max_episode_steps", None) or 27_000):  # Atari's limit, if it has none
                obs, reward, terminated, truncated, _ = env.step(agent.act(obs))
                returns[episode] += float(reward)
                if terminated or truncated:
                    break
    return returns


def stop(message: str, status: int = 2) -> NoReturn:
    tqdm.write(" ".join(message.split()), file=sys.stderr)
    raise SystemExit(status)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_finite(step: int, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            stop(f"Stopped at step {step}: {name} is NaN or infinite. What was saved before is untouched.", 1)


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Room on the GPU if it fits there with 2 GB to spare. On the CPU, pages take memory only once written."""
    fits = device.type == "cuda" and math.prod(shape) * dtype.itemsize + 2e9 < torch.cuda.mem_get_info()[0]
    try:
        return torch.empty(shape, dtype=dtype, device=device if fits else "cpu")
    except RuntimeError:
        stop(f"--buffer-size: {shape[0]} slots do not fit in memory")


def to_chunks(rows: Tensor) -> list[Tensor]:
    """Pieces that share the rows' memory. As plain views, torch.save would write the unused capacity too."""
    return [torch.from_numpy(chunk.cpu().numpy()) for chunk in rows.split(10_000)]


def from_chunks(rows: Tensor, chunks: list[Tensor]) -> None:
    """Frees each piece as it is copied, so that a buffer is never in memory twice."""
    for piece in rows[: sum(map(len, chunks))].split([len(chunk) for chunk in chunks]):
        piece.copy_(chunks.pop(0))


class Resumable(gym.Wrapper):
    """Pickling loses a simulator's state, so keep what rebuilds it: the RNG before the reset, and the actions since."""

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        self.state: dict[str, Any] = {"rng": self.np_random.bit_generator.state, "actions": []}
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        self.state["actions"].append(np.asarray(action).tolist())
        return self.env.step(action)

    def restore(self, state: dict[str, Any]) -> np.ndarray:
        self.np_random.bit_generator.state = state["rng"]
        obs, _ = self.reset()
        for action in state["actions"]:
            obs, *_ = self.step(np.asarray(action, self.action_space.dtype))
        return obs


class Run:
    """The run folder: config.json, metrics.csv, model.pt and checkpoint.pt."""

    FORMAT = 1
    MAY_CHANGE = "exp_name|run_dir|cuda.*|torch_.*|threads|track|wandb_.*|eval_.*|checkpoint_minutes|total_timesteps"

    def __init__(self, args: Args) -> None:
        name = f"{args.env_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.dir = Path(args.run_dir or "runs/" + re.sub(r"[/:\\]", "-", name))
        self.args, self.saved_at = args, time.monotonic()
        self.lock = filelock.FileLock(self.dir / ".lock", blocking=False)
        self.wandb: Any = None
        self.config: dict[str, Any] = {
            "script": Args.exp_name,
            "flags": vars(args) | {"run_dir": str(self.dir)},
            "versions": {package: version(package) for package in ("torch", "numpy", "gymnasium", "mujoco")},
            "id": uuid.uuid4().hex,
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.lock.release()
        if self.wandb:
            self.wandb.finish(exit_code=int(error is not None))
        command = shlex.join(sys.orig_argv + ([] if self.args.run_dir else ["--run-dir", str(self.dir)]))
        if isinstance(error, KeyboardInterrupt):
            stop(f"Interrupted. Continue from the last checkpoint with: {command}", 130)
        if isinstance(error, filelock.Timeout):
            stop(f"--run-dir {self.dir} is in use by another process")
        if isinstance(error, OSError) and error.errno:
            stop(f"{error}. Once that is fixed, continue from the last checkpoint with: {command}", 1)

    def claim(self) -> None:
        """Locks the folder, if it is new or holds this same run."""
        if any((self.dir / name).exists() for name in ("config.json", "metrics.csv", "model.pt", "checkpoint.pt")):
            try:
                old = json.loads((self.dir / "config.json").read_text())
                script, flags, self.config["id"] = old["script"], old["flags"], old["id"]
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                stop(f"--run-dir {self.dir} holds other files: its config.json is missing or is not a run's")
            if script != Args.exp_name:
                stop(f"--run-dir {self.dir} belongs to {script}.py")
            for name, value in vars(self.args).items():
                if flags.get(name) != value and not re.fullmatch(self.MAY_CHANGE, name):
                    stop(f"--run-dir {self.dir} was started with {flag(name)} {flags.get(name)}, not {value}")
            if (self.dir / "model.pt").exists() and not (self.dir / "checkpoint.pt").exists():
                stop(f"--run-dir {self.dir} has a model but no checkpoint.pt to continue from")
        self.lock.acquire()

    def start(self, agent: Agent, env: Resumable) -> tuple[int, np.ndarray]:
        """The step and observation to go on from. Writes nothing until the checkpoint, if any, has loaded."""
        self.claim()
        step, obs, metrics = 0, env.reset()[0], b"global_step,metric,value\n"
        if (path := self.dir / "checkpoint.pt").exists():
            try:
                with zipfile.ZipFile(path) as archive:
                    if archive.testzip():  # torch.load skips the checksums
                        raise ValueError("bad checksum")
                state = torch.load(path, map_location="cpu", weights_only=True)
                if state["format"] > self.FORMAT:
                    stop(f"{path} has format {state['format']}, which needs a newer version of this script")
                if state["step"] > self.args.total_timesteps:
                    stop(f"--total-timesteps must be at least {state['step']}, the step that {self.dir} has reached")
                agent.load_state_dict(state["agent"])
                step, obs, metrics = state["step"], env.restore(state["env"]), state["metrics"].encode()
                torch.set_rng_state(state["rng"])
            except Exception as error:
                stop(f"{path} is damaged or unreadable, and was left as it is: {error!r:.200}")
            self.write("model.pt", agent.policy.state_dict())  # a kill may have come between the two files
        self.write("config.json", json.dumps(self.config, indent=2).encode())
        self.write("metrics.csv", metrics)
        if self.args.track:
            import wandb

            self.wandb = wandb.init(
                project=self.args.wandb_project_name,
                entity=self.args.wandb_entity,
                name=self.dir.name,
                config=vars(self.args),
                id=self.config["id"],
                resume="allow",
            )
            self.wandb.define_metric("*", step_metric="global_step")  # wandb's own step cannot go back on resume
        return step, obs

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        metrics = {name: float(value) for name, value in metrics.items()}
        check_finite(step, metrics)
        with open(self.dir / "metrics.csv", "a") as file:
            file.writelines(f"{step},{name},{value:.9g}\n" for name, value in metrics.items())
        if self.wandb:
            self.wandb.log({"global_step": step, **metrics})

    def save(self, step: int, agent: Agent, env: Resumable) -> None:
        weights = nn.utils.get_total_norm(agent.networks.parameters(), math.inf).item()
        check_finite(step, {name: float(value) for name, value in agent.metrics.items()} | {"a weight": weights})
        state = {"format": self.FORMAT, "step": step, "agent": agent.state_dict(), "env": env.state}
        state |= {"rng": torch.get_rng_state(), "metrics": (self.dir / "metrics.csv").read_text()}
        self.write("checkpoint.pt", state)
        self.write("model.pt", agent.policy.state_dict())
        self.saved_at = time.monotonic()

    def write(self, name: str, content: bytes | dict[str, Any]) -> None:
        """Replaces a file whole or not at all."""
        partial = self.dir / f"{name}.partial"
        try:
            with open(partial, "wb") as file:
                file.write(content) if isinstance(content, bytes) else torch.save(content, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.dir / name)
        except RuntimeError as error:  # torch.save hides a full disk or a Ctrl-C behind an error of its own
            raise error.__context__ or error from None
        finally:
            partial.unlink(missing_ok=True)


def train(args: Args) -> Path:
    """Trains, or continues the run in args.run_dir, and returns the run folder."""
    torch.manual_seed(args.seed)
    torch.set_num_threads(args.threads)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")

    with Run(args) as run, Resumable(make_env(args.env_id, args.seed)) as env:
        agent = Agent(env, args, device)
        start, obs = run.start(agent, env)
        print(f"Training on {device} in {run.dir}")
        timed_step, timed_at = start, time.monotonic()
        bar = tqdm(range(start + 1, args.total_timesteps + 1), initial=start, total=args.total_timesteps, mininterval=1)
        for step in bar:
            action = agent.explore(obs, step)
            check_finite(step, {"the environment's observation": obs, "the diverged policy's action": action})
            next_obs, reward, terminated, truncated, info = env.step(action)
            check_finite(step, {"the environment's observation": next_obs, "the environment's reward": reward})
            agent.buffer.add(obs, action, float(reward), next_obs, terminated)
            obs = next_obs
            if done := terminated or truncated:
                episode = info["episode"]
                run.log(step, {"charts/episodic_return": episode["r"], "charts/episodic_length": episode["l"]})
                bar.set_postfix_str(f"return {episode['r']:.1f}", refresh=False)
                obs, _ = env.reset()

            if step > args.learning_starts:
                agent.update(step)

            if step % 100 == 0:
                if step > args.learning_starts:
                    run.log(step, agent.metrics | {"charts/SPS": (step - timed_step) / (time.monotonic() - timed_at)})
                timed_step, timed_at = step, time.monotonic()
            if args.eval_frequency and step % args.eval_frequency == 0:
                returns = evaluate(agent, make_env(args.env_id, args.seed + step), args.eval_episodes)
                run.log(step, {"eval/episodic_return": np.mean(returns)})
                timed_step, timed_at = step, time.monotonic()
            due = time.monotonic() - run.saved_at >= 60 * args.checkpoint_minutes
            if step == args.total_timesteps or (due and (done or step % 50_000 == 0)):  # an episode may never end
                run.save(step, agent, env)
    return run.dir


if __name__ == "__main__":
    train(tyro.cli(Args, description=__doc__))
