# /// script
# requires-python = ">=3.14,<3.15"
# dependencies = [
#   "torch>=2.11", "numpy>=2.6", "tyro>=1.0.17", "tqdm>=4.70", "filelock>=4.7", "wandb>=0.32",
#   "gymnasium>=1.4,<2", "ale-py>=0.12.1,<0.13", "opencv-python-headless>=5.1",
# ]
# ///
"""Dueling-DQN (Wang et al., 2016) for Atari.

The network regresses on y, where Q is the target network:

    y = r + gamma * (1 - terminated) * max_a' Q(s', a')

Run: python dqn_atari.py --env-id BreakoutNoFrameskip-v4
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
from typing import Any, NamedTuple, NoReturn

import ale_py
import gymnasium as gym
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
    eval_frequency: int = 250_000  # steps between evaluations; 0: never
    eval_episodes: int = 10  # whole games per evaluation, with epsilon 0.05
    checkpoint_minutes: float = 10  # minutes between checkpoints; 0: after every game

    env_id: str = "BreakoutNoFrameskip-v4"  # an Atari game, as GameNoFrameskip-v4 or ALE/Game-v5
    env_kwargs: str = "{}"  # keyword arguments for gym.make, as JSON
    total_timesteps: int = 3_750_000  # agent steps, of 4 emulator frames each (K)
    learning_starts: int = 50_000  # steps of random actions before the first update
    learning_rate: float = 2.5e-4  # RMSprop's step size
    buffer_size: int = 1_000_000  # frames kept for replay: one per step, and one more per game
    batch_size: int = 32  # transitions per update
    gamma: float = 0.99  # discount per step (gamma)
    train_frequency: int = 4  # steps between updates
    target_network_frequency: int = 40_000  # steps between target updates (M)
    start_e: float = 1.0  # probability of a random action at step 0 (epsilon)
    end_e: float = 0.1  # final probability of a random action
    exploration_steps: int = 1_000_000  # steps from start-e to end-e


class OneDnnLinear(nn.Linear):
    """nn.Linear that runs on oneDNN where no derivative is taken: 2x faster on AMD's AVX-512."""

    def forward(self, x: Tensor) -> Tensor:
        is_inference = not (torch.is_grad_enabled() or torch._C._are_functorch_transforms_active())
        is_cpu_batch = x.is_cpu and x.dtype == torch.float32 and x.ndim == 2 and len(x) > 1
        if is_inference and is_cpu_batch and torch.backends.cpu.get_cpu_capability() == "AVX512":
            return super().forward(x.to_mkldnn()).to_dense()
        return super().forward(x)


def normalize_frames(stacks: Tensor) -> Tensor:
    """uint8 [N, 4, 84, 84] to floats in [0, 1], channels-last for faster convolutions."""
    return torch.stack(stacks.unbind(1), dim=3).permute(0, 3, 1, 2).float().div_(255)


class DuelingNetwork(nn.Module):
    def __init__(self, action_count: int) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(4, 32, 8, stride=4),
            nn.ReLU(inplace=True),
            nn.Conv2d(32, 64, 4, stride=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(64, 64, 3, stride=1),
            nn.ReLU(inplace=True),
            nn.Flatten(),
        ).to(memory_format=torch.channels_last)
        self.value = self.make_head(1)
        self.advantage = self.make_head(action_count)

    def make_head(self, size: int) -> nn.Sequential:
        return nn.Sequential(OneDnnLinear(3136, 512), nn.ReLU(inplace=True), nn.Linear(512, size))

    def forward(self, obs: Tensor) -> Tensor:
        """Each action's value, [N, action_count]."""
        features = self.features(obs)
        advantage = self.advantage(features)
        return self.value(features) + advantage - advantage.mean(dim=1, keepdim=True)


class Batch(NamedTuple):
    obs: Tensor  # uint8 [N, 4, 84, 84]
    action: Tensor  # [N, 1]
    reward: Tensor  # [N]
    next_obs: Tensor  # uint8 [N, 4, 84, 84]
    terminated: Tensor  # [N]


class ReplayBuffer:
    """Stores each frame once. A transition has 5 frame ids: obs is the first 4, next_obs the last 4."""

    def __init__(self, capacity: int, expected_frame_count: int = sys.maxsize) -> None:
        self.capacity = capacity
        self.frames = np.zeros((min(capacity, expected_frame_count), 84, 84), np.uint8)
        self.rows = np.zeros((capacity, 8))  # 5 frame ids, action, reward, terminated
        self.stack_ids: list[int] = []  # the frame ids of the last next_obs
        self.frame_count = 0
        self.transition_count = 0
        self.oldest_index = 0  # of the transitions whose frames are not overwritten

    def add_frame(self, frame: np.ndarray) -> int:
        if self.frame_count == len(self.frames) < self.capacity:  # more frames than expected
            self.frames = np.concatenate([self.frames, self.frames[: self.capacity - self.frame_count]])
        np.copyto(self.frames[self.frame_count % self.capacity], frame, casting="safe")
        self.frame_count += 1
        return self.frame_count - 1

    def add(self, obs: Any, action: int, reward: float, next_obs: Any, terminated: bool) -> None:
        if not np.array_equal(obs[1:], next_obs[:-1]):
            raise ValueError("next_obs must be obs shifted by one frame: frames are stored once")
        if not np.array_equal(obs, self.frames[[i % self.capacity for i in self.stack_ids]]):
            if (obs == obs[0]).all():  # a game starts on 4 copies of one frame
                self.stack_ids = [self.add_frame(obs[0])] * 4
            else:
                self.stack_ids = [self.add_frame(frame) for frame in obs]
        frame_ids = [*self.stack_ids, self.add_frame(next_obs[-1])]
        self.rows[self.transition_count % self.capacity] = [*frame_ids, action, reward, terminated]
        self.stack_ids = frame_ids[1:]
        self.transition_count += 1
        while self.rows[self.oldest_index % self.capacity, 0] < self.frame_count - self.capacity:
            self.oldest_index += 1

    def sample(self, size: int, device: torch.device) -> Batch:
        indices = torch.randint(self.oldest_index, self.transition_count, (size,)).numpy()
        rows = self.rows[indices % self.capacity]
        frames = torch.from_numpy(self.frames[rows[:, :5].astype(int) % self.capacity]).to(device)
        action, reward, terminated = torch.from_numpy(rows[:, 5:]).float().to(device).T
        return Batch(frames[:, :4], action[:, None].long(), reward, frames[:, 1:], terminated)


def make_fused_rmsprop(parameters: list[nn.Parameter], learning_rate: float) -> torch.optim.Adam:
    """RMSprop (alpha 0.95, eps 0.01) on Adam's fused kernel, which torch's RMSprop lacks."""
    optimizer = torch.optim.Adam(parameters, learning_rate, betas=(0.0, 0.95), eps=0.01, fused=True)
    for parameter in parameters:
        optimizer.state[parameter] = {
            "step": parameter.new_tensor(1e3),  # large enough to turn off Adam's bias correction
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return optimizer


class Agent:
    def __init__(self, env: gym.Env, args: Args, device: torch.device) -> None:
        self.args = args
        self.device = device
        self.action_count = gym.spaces.flatdim(env.action_space)
        self.buffer = ReplayBuffer(args.buffer_size, expected_frame_count=2 * args.total_timesteps)
        self.policy = DuelingNetwork(self.action_count).to(device)  # the online Q-network
        self.target = copy.deepcopy(self.policy)
        self.optimizer = make_fused_rmsprop(list(self.policy.parameters()), args.learning_rate)
        self.metrics: dict[str, Tensor | float] = {}  # every entry is logged

    @torch.no_grad()
    def act(self, obs: np.ndarray, epsilon: float = 0.05) -> int:
        if torch.rand(()) < epsilon:
            return int(torch.randint(self.action_count, ()))
        return int(self.policy(normalize_frames(torch.from_numpy(obs[None]).to(self.device))).argmax())

    def explore(self, obs: np.ndarray, step: int) -> int:
        args = self.args
        epsilon = np.interp(step, [0, args.exploration_steps], [args.start_e, args.end_e])
        return self.act(obs, epsilon if step > args.learning_starts else 1.0)

    def update(self, step: int) -> None:
        if step % self.args.train_frequency == 0:
            batch = self.buffer.sample(self.args.batch_size, self.device)
            obs, action = batch.obs, batch.action
            y = self.compute_targets(batch)
            self.metrics |= self.update_critic(obs, action, y)
        if step % self.args.target_network_frequency == 0:
            self.update_target_networks()

    @torch.no_grad()
    def compute_targets(self, batch: Batch) -> Tensor:
        next_obs = normalize_frames(batch.next_obs)
        next_q = self.target(next_obs).amax(dim=1)
        return batch.reward + self.args.gamma * (1 - batch.terminated) * next_q

    def update_critic(self, obs: Tensor, action: Tensor, y: Tensor) -> dict[str, Tensor]:
        q = self.policy(normalize_frames(obs)).gather(1, action)[:, 0]
        loss = F.huber_loss(q, y, reduction="sum")  # with eps 0.01, a mean shrinks steps up to 32x
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"losses/td_loss": loss.detach() / len(y), "losses/q_values": q.detach().mean()}

    def update_target_networks(self) -> None:
        self.target.load_state_dict(self.policy.state_dict())


def train(args: Args) -> Path:
    """Trains, or resumes the run in args.run_dir, and returns the run directory."""
    with Run(args) as run:
        env, agent, obs = run.start()
        for step in run.steps():
            action = agent.explore(obs, step)
            next_obs, reward, terminated, truncated, info = env.step(action)
            clipped_reward = np.sign(float(reward))
            agent.buffer.add(obs, action, clipped_reward, next_obs, terminated or info["life_lost"])
            obs = env.reset()[0] if terminated or truncated else next_obs
            if step > args.learning_starts:
                agent.update(step)
            run.record(step, info)
    return run.dir


# The algorithm ends here. Below are the environment, evaluation, logging and the command line.

LOG_INTERVAL = 100  # steps
SAVE_INTERVAL = 10_000  # steps
MAX_EVAL_EPISODE_STEPS = 27_000  # Atari's limit, for an environment that registers none
GRAPHED_STEPS = ["policy", "compute_targets", "update_critic"]


class LivesAndFire(gym.Wrapper):
    """Reports a lost life as info["life_lost"], and presses FIRE to start each life."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        meanings = env.get_wrapper_attr("get_action_meanings")()
        self.fire_action = meanings.index("FIRE") if "FIRE" in meanings else None
        self.lives = 0

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        if self.fire_action is not None:
            obs, _, terminated, truncated, info = self.env.step(self.fire_action)
            if terminated or truncated:
                return self.reset()
        self.lives = info["lives"]
        return obs, info

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        life_lost = info["lives"] < self.lives
        if life_lost and self.fire_action is not None and not (terminated or truncated):
            obs, fire_reward, terminated, truncated, info = self.env.step(self.fire_action)
            reward = float(reward) + float(fire_reward)
        self.lives = info["lives"]
        return obs, float(reward), terminated, truncated, info | {"life_lost": life_lost}


def make_env(env_id: str, seed: int, env_kwargs: str = "{}", **kwargs: Any) -> gym.Env:
    """The game under DeepMind's protocol. An episode is a whole game, with unclipped rewards."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    warnings.filterwarnings("ignore", ".*is out of date")  # v4 is deliberate
    try:
        env = gym.make(env_id, frameskip=1, obs_type="grayscale", **json.loads(env_kwargs) | kwargs)
    except TypeError as error:
        advice = "constructor arguments go in --env-kwargs; for tasks other than Atari use"
        exit_with_error(f"--env-id {env_id}: {error} ({advice} td3_continuous.py or examples/cartpole.py)")
    except (gym.error.Error, ImportError, ValueError, RuntimeError) as error:
        exit_with_error(f"--env-id {env_id}: {error}")
    has_noop = "NOOP" in env.get_wrapper_attr("get_action_meanings")()
    env = gym.wrappers.AtariPreprocessing(env, noop_max=30 if has_noop else 0)
    env = gym.wrappers.FrameStackObservation(LivesAndFire(env), 4)
    env = gym.wrappers.RecordEpisodeStatistics(env, stats_key="episode_statistics")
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
        "versions": {package.__name__: package.__version__ for package in (torch, np, gym, ale_py)},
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
    check_range(5, 10**10, "buffer_size")  # one transition has 5 frames
    check_range(1, np.inf, "train_frequency", "target_network_frequency", "exploration_steps")
    check_range(0, 1, "gamma", "start_e", "end_e")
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
