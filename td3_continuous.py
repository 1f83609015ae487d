# /// script
# requires-python = ">=3.14"
# dependencies = [
#   "torch>=2.11", "numpy>=2.6", "tyro>=1.0.17", "tqdm>=4.70", "filelock>=4.7", "wandb>=0.32",
#   "gymnasium[mujoco]>=1.4,<2", "mujoco>=4.2,<4.3",
# ]
# ///
"""TD3 (Fujimoto et al., 2018) for continuous actions.

Both critics regress on y, where Q is the smaller of the two target critics:

    y = r + gamma * (1 - terminated) * Q(s', target_actor(s') + clipped noise)

Run: python td3_continuous.py --env-id HalfCheetah-v4
"""

import copy
import csv
import hashlib
import json
import os
import random
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

import gymnasium as gym
import mujoco
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from tqdm import tqdm

try:
    import raa_utils  # optional: adds checkpoints and CUDA graphs
except ModuleNotFoundError:
    raa_utils = None  # type: ignore[assignment]


@dataclass
class Args:
    exp_name: str = Path(__file__).stem  # part of the default run directory's name
    seed: int = 1  # seeds the networks, the sampling and the environments
    run_dir: str | None = None  # the directory to write or resume; by default a new one in runs/
    cuda: bool = True  # use a GPU if there is one
    cudagraphs: bool = True  # on a GPU, replay CUDA graphs if this script is unedited
    force_cudagraphs: bool = False  # replay them for an edited script too (see docs/usage.md)
    torch_deterministic: bool = True  # use cuDNN's deterministic kernels only
    threads: int = 1  # CPU threads for torch
    track: bool = False  # send the flags and metrics to Weights & Biases
    wandb_project_name: str = os.environ.get("WANDB_PROJECT", "raa")  # the wandb project
    wandb_entity: str | None = None  # the wandb team or user
    eval_frequency: int = 10_000  # steps between evaluations; 0: never
    eval_episodes: int = 10  # episodes per evaluation, without noise
    checkpoint_minutes: float = 10  # minutes between checkpoints; 0: after every episode

    env_id: str = "HalfCheetah-v4"  # a Gymnasium id, or module:id, with bounded continuous actions
    env_kwargs: str = "{}"  # keyword arguments for gym.make, as JSON
    total_timesteps: int = 1_000_000  # environment steps (K)
    learning_starts: int = 10_000  # steps of random actions before the first update
    learning_rate: float = 1e-3  # Adam's step size, for the actor and the critics
    buffer_size: int = 1_000_000  # transitions kept for replay
    batch_size: int = 100  # transitions per update (N)
    gamma: float = 0.99  # discount per step (gamma)
    tau: float = 0.005  # weight of the online network in a target update (tau)
    policy_frequency: int = 2  # steps between updates of the actor and the targets (M)
    exploration_noise: float = 0.1  # s.d. of the acting noise, in half action ranges (sigma)
    policy_noise: float = 0.2  # s.d. of the target action's noise, in half action ranges
    noise_clip: float = 0.5  # bound on the target action's noise, in half action ranges


class OneDnnLinear(nn.Linear):
    """nn.Linear that runs on oneDNN where no derivative is taken: 2x faster on AMD's AVX-512."""

    def forward(self, x: Tensor) -> Tensor:
        is_inference = not (torch.is_grad_enabled() or torch._C._are_functorch_transforms_active())
        is_cpu_batch = x.is_cpu and x.dtype == torch.float32 and x.ndim == 2 and len(x) > 1
        if is_inference and is_cpu_batch and torch.backends.cpu.get_cpu_capability() == "AVX512":
            return super().forward(x.to_mkldnn()).to_dense()
        return super().forward(x)


def make_mlp(input_size: int, output_size: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_size, 400),
        nn.ReLU(inplace=True),
        OneDnnLinear(400, 300),
        nn.ReLU(inplace=True),
        nn.Linear(300, output_size),
    )


class Critics(nn.ModuleList):
    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """Each critic's values, [2, N]."""
        x = torch.cat([obs, action], dim=1)
        return torch.stack([critic(x).squeeze(1) for critic in self])


class Batch(NamedTuple):
    obs: Tensor  # [N, obs_size]
    action: Tensor  # [N, action_size], in [-1, 1]
    reward: Tensor  # [N]
    next_obs: Tensor  # [N, obs_size]
    terminated: Tensor  # [N]


class ReplayBuffer:
    def __init__(self, capacity: int, obs_size: int, action_size: int) -> None:
        self.widths = [obs_size, action_size, obs_size, 1, 1]
        self.rows = np.zeros((capacity, sum(self.widths)), np.float32)  # unused rows take no memory
        self.transition_count = 0

    def add(self, obs: Any, action: Any, reward: Any, next_obs: Any, terminated: bool) -> None:
        row = np.concatenate([obs, action, next_obs, [reward, terminated]])
        self.rows[self.transition_count % len(self.rows)] = row
        self.transition_count += 1

    def sample(self, size: int, device: torch.device) -> Batch:
        indices = torch.randint(min(self.transition_count, len(self.rows)), (size,)).numpy()
        rows = torch.from_numpy(self.rows[indices]).to(device)
        obs, action, next_obs, reward, terminated = rows.split(self.widths, dim=1)
        return Batch(obs, action, reward[:, 0], next_obs, terminated[:, 0])


class Agent:
    def __init__(self, env: gym.Env, args: Args, device: torch.device) -> None:
        self.args = args
        self.device = device
        obs_size = gym.spaces.flatdim(env.observation_space)
        self.action_size = gym.spaces.flatdim(env.action_space)
        self.buffer = ReplayBuffer(args.buffer_size, obs_size, self.action_size)
        self.policy = make_mlp(obs_size, self.action_size).append(nn.Tanh()).to(device)  # the actor
        self.critic = Critics(make_mlp(obs_size + self.action_size, 1) for _ in range(2)).to(device)
        self.target_policy = copy.deepcopy(self.policy)
        self.target = copy.deepcopy(self.critic)
        self.actor_optimizer = torch.optim.Adam(self.policy.parameters(), args.learning_rate, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), args.learning_rate, fused=True)
        self.metrics: dict[str, Tensor | float] = {}  # every entry is logged

    @torch.no_grad()
    def act(self, obs: np.ndarray) -> np.ndarray:
        return self.policy(torch.from_numpy(obs[None]).to(self.device))[0].cpu().numpy()

    def explore(self, obs: np.ndarray, step: int) -> np.ndarray:
        if step <= self.args.learning_starts:
            return 2 * torch.rand(self.action_size).numpy() - 1
        action = self.act(obs) + self.args.exploration_noise * torch.randn(self.action_size).numpy()
        return action.clip(-1, 1)

    def update(self, step: int) -> None:
        batch = self.buffer.sample(self.args.batch_size, self.device)
        obs, action = batch.obs, batch.action
        y = self.compute_targets(batch)
        self.metrics |= self.update_critic(obs, action, y)
        if step % self.args.policy_frequency == 0:
            self.metrics |= self.update_actor(obs)
            self.update_target_networks()

    @torch.no_grad()
    def compute_targets(self, batch: Batch) -> Tensor:
        noise = self.args.policy_noise * torch.randn_like(batch.action)
        noise = noise.clamp(-self.args.noise_clip, self.args.noise_clip)
        next_action = (self.target_policy(batch.next_obs) + noise).clamp(-1, 1)
        next_q = self.target(batch.next_obs, next_action).amin(dim=0)
        return batch.reward + self.args.gamma * (1 - batch.terminated) * next_q

    def update_critic(self, obs: Tensor, action: Tensor, y: Tensor) -> dict[str, Tensor]:
        q = self.critic(obs, action)
        loss = F.mse_loss(q, y.expand_as(q), reduction="sum") / len(y)  # summed over both critics
        self.critic_optimizer.zero_grad()
        loss.backward()
        self.critic_optimizer.step()
        return {"losses/qf_loss": loss.detach() / 2, "losses/q_values": q.detach().mean()}

    def update_actor(self, obs: Tensor) -> dict[str, Tensor]:
        loss = -self.critic[0](torch.cat([obs, self.policy(obs)], dim=1)).mean()
        self.actor_optimizer.zero_grad()
        loss.backward(inputs=list(self.policy.parameters()))  # skips the critic's weight gradients
        self.actor_optimizer.step()
        return {"losses/actor_loss": loss.detach()}

    def update_target_networks(self) -> None:
        self.polyak_update(self.target_policy, self.policy, out=self.target_policy)
        self.polyak_update(self.target, self.critic, out=self.target)

    @torch.no_grad()
    def polyak_update(self, target: nn.Module, online: nn.Module, out: nn.Module) -> None:
        parameters = zip(target.parameters(), online.parameters(), out.parameters(), strict=True)
        for old, new, result in parameters:
            torch.lerp(old, new, self.args.tau, out=result)  # (1 - tau) * old + tau * new


def train(args: Args) -> Path:
    """Trains, or resumes the run in args.run_dir, and returns the run directory."""
    with Run(args) as run:
        env, agent, obs = run.start()
        for step in run.steps():
            action = agent.explore(obs, step)
            next_obs, reward, terminated, truncated, info = env.step(action)
            agent.buffer.add(obs, action, reward, next_obs, terminated)
            obs = env.reset()[0] if terminated or truncated else next_obs
            if step > args.learning_starts:
                agent.update(step)
            run.record(step, info)
    return run.dir


# The algorithm ends here. Below are the environment, evaluation, logging and the command line.

LOG_INTERVAL = 100  # steps
SAVE_INTERVAL = 10_000  # steps
MAX_EVAL_EPISODE_STEPS = 27_000  # Atari's limit, for an environment that registers none
GRAPHED_STEPS = ["policy", "compute_targets", "update_critic", "update_actor", "polyak_update"]


class FlatEnv(gym.Wrapper):
    """Has flat float32 observations and actions in [-1, 1], and reports each episode's return."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        box = env.action_space
        if not (isinstance(box, gym.spaces.Box) and box.dtype.kind == "f" and box.is_bounded()):
            raise ValueError(f"TD3 needs bounded continuous actions, not {box}")
        self.box = box
        self.action_scale = box.high / 2 - box.low / 2
        self.action_bias = box.high / 2 + box.low / 2
        self.action_space = gym.spaces.Box(-1, 1, [box.low.size])
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, [gym.spaces.flatdim(env.observation_space)])
        self.episode_returns = 0.0
        self.episode_lengths = 0
        layer: Any = self
        while layer.env.has_wrapper_attr("return_rms"):  # count rewards below NormalizeReward
            layer = layer.env
        # Gymnasium deep-copies its wrappers' arguments, and a bound method would include the task.
        layer.env = gym.wrappers.TransformReward(layer.env, lambda reward: self.count_reward(reward))

    def count_reward(self, reward: Any) -> Any:
        self.episode_returns += np.array(reward).item()
        return reward

    def flatten_obs(self, obs: Any) -> np.ndarray:
        flat_obs = np.array(gym.spaces.flatten(self.env.observation_space, obs), np.float32)
        return check_finite(flat_obs, "the environment's observation")

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self.episode_returns = 0.0
        self.episode_lengths = 0
        return self.flatten_obs(obs), info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        action = check_finite(action, "the policy's action").reshape(self.box.shape)
        action = (self.action_bias + self.action_scale * action).clip(self.box.low, self.box.high)
        obs, reward, terminated, truncated, info = self.env.step(action.astype(self.box.dtype))
        reward = check_finite(np.array(reward).item(), "the environment's reward")
        self.episode_lengths += 1
        if terminated or truncated:
            info = info | {"episode_statistics": {"r": self.episode_returns, "l": self.episode_lengths}}
        return self.flatten_obs(obs), float(reward), terminated, truncated, info


def make_env(env_id: str, seed: int, env_kwargs: str = "{}", **kwargs: Any) -> gym.Env:
    mujoco.set_mju_user_warning(warnings.warn)  # or MuJoCo writes a log to the working directory
    warnings.filterwarnings("ignore", ".*(is out of date|settotalmass)")  # v4 is deliberate
    # Seeds NumPy generators that the task creates without a seed, as to draw a goal in __init__.
    with patch("numpy.random.bit_generator.randbits", random.Random(seed).getrandbits):
        try:
            env = FlatEnv(gym.make(env_id, **json.loads(env_kwargs) | kwargs))
        except TypeError as error:
            exit_with_error(f"--env-id {env_id}: {error} (constructor arguments go in --env-kwargs)")
        except (gym.error.Error, ImportError, ValueError) as error:
            advice = "for Atari use dqn_atari.py; for discrete actions, examples/cartpole.py"
            exit_with_error(f"--env-id {env_id}: {error} ({advice})")
        env.unwrapped.observation_space.seed(seed)
        env.unwrapped.action_space.seed(seed + 1)
        env.reset(seed=seed)
    return env


def make_training_env(args: Args, **kwargs: Any) -> gym.Env:
    """Seeds the global generators first, so that equal flags always build the same task."""
    torch.manual_seed(args.seed)
    np.random.seed(args.seed)
    random.seed(args.seed)
    return make_env(args.env_id, args.seed, args.env_kwargs, **kwargs)


def make_eval_env(args: Args, seed: int, run_dir: Path, **kwargs: Any) -> gym.Env:
    """The task that run_dir was trained on, with episodes drawn from seed. play.py calls this too."""
    with preserve_rng_state():
        env = make_training_env(args, **kwargs)
    if env.has_wrapper_attr("obs_rms"):  # NormalizeObservation gets training's statistics, frozen
        statistics = SimpleNamespace(**np.load(run_dir / "obs_rms.npz"), update=lambda _: None)
        env.set_wrapper_attr("obs_rms", statistics)
    env.reset(seed=seed)
    return env


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        yield
    np.random.set_state(numpy_state)
    random.setstate(python_state)


def evaluate(agent: Agent, env: gym.Env, episodes: int) -> list[float]:
    if not env.has_wrapper_attr("episode_returns"):  # env is not from make_env
        env = gym.wrappers.RecordEpisodeStatistics(env)
    returns = []
    for _ in tqdm(range(episodes), "evaluating", leave=False, delay=1):
        obs, _ = env.reset()
        for _ in range(getattr(env.spec, "max_episode_steps", None) or MAX_EVAL_EPISODE_STEPS):
            obs, _, terminated, truncated, _ = env.step(agent.act(obs))
            if terminated or truncated:
                break
        returns.append(float(env.get_wrapper_attr("episode_returns")))
    return returns


class MetricLogger:
    """Appends metrics to a CSV file and, after start_tracking, sends them to Weights & Biases."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.wandb_run: Any = None

    def start_tracking(self, args: Args, run_id: str | None, stack: ExitStack) -> None:
        import wandb

        options: dict = {"name": self.path.parent.name, "config": vars(args), "id": run_id}
        self.wandb_run = wandb.init(args.wandb_entity, args.wandb_project_name, resume="allow", **options)
        self.wandb_run.define_metric("*", step_metric="global_step")  # wandb's step cannot decrease
        stack.push(lambda error_type, *_: self.wandb_run.finish(exit_code=int(bool(error_type))))

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        values = {name: float(value) for name, value in metrics.items()}
        for name, value in values.items():
            if name.endswith("loss"):
                check_finite(value, name)
        with open(self.path, "a", encoding="utf-8", newline="") as file:
            rows = [(step, name, f"{value:.9g}") for name, value in values.items()]
            csv.writer(file, lineterminator="\n").writerows(rows)
        if self.wandb_run:
            self.wandb_run.log({"global_step": step, **values})


class Run(ExitStack):
    """Owns a run's environment, agent and directory, and schedules logging, evaluation and saving."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        validate_args(args)
        torch.set_num_threads(args.threads)
        torch.backends.cudnn.deterministic = args.torch_deterministic
        torch.empty(8_000_000)  # raises glibc's mmap threshold, so that updates reuse freed memory
        self.args = args
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.env = self.enter_context(make_training_env(args))
        try:
            self.agent = Agent(self.env, args, self.device)
        except MemoryError as error:
            exit_with_error(f"Too little memory for --buffer-size {args.buffer_size}: {error}")
        name = f"{args.env_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.dir = Path(args.run_dir or "runs/" + name.replace("/", "-").replace(":", "-"))
        self.config = make_config(args, self.device)
        self.logger = MetricLogger(self.dir / "metrics.csv")
        self.step = 0
        self.timer_start = (0, 0.0)  # the step and time from which charts/SPS is measured

    def start(self) -> tuple[gym.Env, Agent, np.ndarray]:
        if raa_utils:
            obs = raa_utils.attach(self, GRAPHED_STEPS)
        else:
            create_run_directory(self.dir, self.config)
            obs, _ = self.env.reset()
        if self.args.track:
            self.logger.start_tracking(self.args, self.config.get("id"), self)
        return self.env, self.agent, obs

    def steps(self) -> tqdm:
        """The remaining steps. Between them, raa_utils checkpoints and handles stop signals."""
        self.timer_start = (self.step, time.monotonic())
        steps = range(self.step + 1, self.args.total_timesteps + 1)
        bar = tqdm(steps, initial=self.step, total=steps.stop - 1, miniters=1, mininterval=1)
        return self.enter_context(bar)

    def record(self, step: int, info: dict[str, Any]) -> None:
        self.step = step
        if episode := info.get("episode_statistics"):
            self.logger.log(step, {"charts/episodic_return": episode["r"], "charts/episodic_length": episode["l"]})
        if step % LOG_INTERVAL == 0:
            start_step, start_time = self.timer_start
            self.timer_start = (step, time.monotonic())
            if step > self.args.learning_starts:
                speed = (step - start_step) / (time.monotonic() - start_time)
                self.logger.log(step, self.agent.metrics | {"charts/SPS": speed})
        if self.args.eval_frequency and step % self.args.eval_frequency == 0:
            self.evaluate()
        elif step % SAVE_INTERVAL == 0 or step == self.args.total_timesteps:
            self.save()

    def evaluate(self) -> None:
        """Saves and scores the policy. If this is interrupted, raa_utils repeats it on resume."""
        self.save()
        with preserve_rng_state(), make_eval_env(self.args, self.args.seed + self.step, self.dir) as env:
            score = np.mean(evaluate(self.agent, env, self.args.eval_episodes))
        self.logger.log(self.step, {"eval/episodic_return": score})
        tqdm.write(f"Step {self.step:,}: evaluation return {score:.5g}")
        self.timer_start = (self.step, time.monotonic())

    def save(self) -> None:
        """Writes model.pt. raa_utils checks the losses first, and calls this at each checkpoint."""
        check_finite(nn.utils.get_total_norm(self.agent.policy.parameters(), np.inf).item(), "a weight")
        with open(self.dir / "model.pt.partial", "wb") as file:
            torch.save(self.agent.policy.state_dict(), file)
        Path(file.name).replace(self.dir / "model.pt")  # atomic
        if self.env.has_wrapper_attr("obs_rms"):
            np.savez(self.dir / "obs_rms.npz", **vars(self.env.get_wrapper_attr("obs_rms")))

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        super().__exit__(error_type, error, traceback)
        if error_type in (KeyboardInterrupt, BrokenPipeError) and not raa_utils and self.step:
            self.save()
            exit_with_error(f"Stopped after step {self.step}. The model is in {self.dir}", 130)
        if error_type is FloatingPointError:
            exit_with_error(f"Stopped after step {self.step}: {error}. Saved files are unchanged.", 1)


def make_config(args: Args, device: torch.device) -> dict[str, Any]:
    return {
        "script": Path(__file__).stem,
        "flags": vars(args),
        "device": str(device),
        "source": hashlib.sha256(Path(__file__).read_text("utf-8").encode()).hexdigest()[:12],
        "versions": {package.__name__: package.__version__ for package in (torch, np, gym, mujoco)},
    }


def create_run_directory(path: Path, config: dict[str, Any]) -> None:
    if any((path / name).exists() for name in ("config.json", "metrics.csv", "model.pt", "checkpoint.pt")):
        exit_with_error(f"--run-dir {path} already holds a run, and resuming needs raa_utils")
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps(config, indent=2, default=str))
    (path / "metrics.csv").write_text("global_step,metric,value\n")
    print(f"Training on {config['device']} in {path} from step 0. No checkpoints without raa_utils")


def exit_with_error(message: str, status: int = 2) -> NoReturn:
    tqdm.write(" ".join(message.split()), file=sys.stderr)
    raise SystemExit(status)


def check_finite(value: Any, name: str) -> Any:
    if not np.isfinite(value).all():
        raise FloatingPointError(f"{name} is NaN or infinite")
    return value


def validate_args(args: Args) -> None:
    def check_range(low: float, high: float, *names: str) -> None:
        for name in names:
            if not low <= (value := getattr(args, name)) <= high or value == np.inf:
                flag = "--" + name.replace("_", "-")
                exit_with_error(f"{flag} must be a finite number in [{low:,}, {high:,}], not {value}")

    check_range(0, 2**32 - 1, "seed")
    check_range(1, 1_024, "threads")
    check_range(1, 10**6, "eval_episodes", "batch_size")
    check_range(1, 10**12, "total_timesteps")
    check_range(0, np.inf, "eval_frequency", "checkpoint_minutes", "learning_starts", "learning_rate")
    check_range(1, 10**10, "buffer_size")
    check_range(1, np.inf, "policy_frequency")
    check_range(0, np.inf, "exploration_noise", "policy_noise", "noise_clip")
    check_range(0, 1, "gamma", "tau")
    try:
        json.loads(args.env_kwargs).keys()
    except (TypeError, ValueError, AttributeError) as error:
        exit_with_error(f"""--env-kwargs must be a JSON object, such as '{{"g": 1}}': {error}""")


def parse_args(argv: list[str] | None = None) -> Args:
    def parse_int(tokens: list[str]) -> int:  # also accepts 1e6
        number = float(tokens[0])
        return int(number if number.is_integer() else tokens[0])

    int_spec = tyro.constructors.PrimitiveConstructorSpec(
        1, "INT", parse_int, lambda value: type(value) is int, lambda value: [str(value)]
    )
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda flag: int_spec if flag.type is int else None)
    args = tyro.cli(Args, args=argv, description=__doc__, registry=registry)
    if raa_utils:  # a resumed run's stored flags replace the defaults
        args = tyro.cli(Args, args=argv, default=raa_utils.stored_flags(args), registry=registry)
    return args


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as on Ctrl-C
    if os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # unless under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    train(parse_args())
