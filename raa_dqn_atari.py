"""Dueling-DQN with Regularized Anderson Acceleration (Shi et al., 2019, Algorithm 1) for Atari.

The network regresses on a mix of the last m targets, where Q_i is target network i:

    TQ_i  = r + gamma * (1 - terminated) * max_a' Q_i(s', a')
    alpha = the weights, summing to 1, that minimize |sum_i alpha_i (TQ_i - Q_i)|^2 + lam mean(Gram) |alpha|^2
    y     = sum_i alpha_i * (beta * Q_i + (1 - beta) * TQ_i)

Run: python raa_dqn_atari.py --env-id BreakoutNoFrameskip-v4 --lam 0.1
"""

import copy
import csv
import hashlib
import json
import random
import signal
import sys
import time
import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import ale_py
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from tqdm import tqdm

try:
    import raa_utils  # checkpoints and CUDA graphs: pip install the repository, or copy the folder beside this file
except ModuleNotFoundError:
    raa_utils = None  # type: ignore[assignment]


@dataclass
class Args:
    exp_name: str = Path(__file__).stem  # names the run's folder
    seed: int = 1  # seeds the networks, the sampling and the environments
    run_dir: str | None = None  # the folder to write, or to resume from; by default a new one in runs/
    cuda: bool = True  # use a GPU if there is one
    cudagraphs: bool = True  # on a GPU, replay acting and updates as CUDA graphs (needs raa_utils)
    torch_deterministic: bool = True  # use cuDNN's deterministic kernels only
    threads: int = 1  # CPU threads for torch
    track: bool = False  # send the config and metrics to Weights & Biases
    wandb_project_name: str = "raa"  # the wandb project
    wandb_entity: str | None = None  # the wandb team or user
    eval_frequency: int = 250_000  # steps between evaluations; 0: never
    eval_episodes: int = 10  # whole games per evaluation, with epsilon 0.05
    checkpoint_minutes: float = 10  # minutes between checkpoints (needs raa_utils); 0: after every game

    env_id: str = "BreakoutNoFrameskip-v4"  # an Atari game, as GameNoFrameskip-v4 or ALE/Game-v5
    total_timesteps: int = 3_750_000  # agent steps, of 4 emulator frames each (K)
    learning_starts: int = 50_000  # steps of random actions before the first update
    learning_rate: float = 2.5e-4  # RMSprop's step size
    buffer_size: int = 1_000_000  # frames kept for replay: one per step, and one more per game
    batch_size: int = 32  # transitions per update
    gamma: float = 0.99  # discount per step (gamma)
    train_frequency: int = 4  # steps between updates
    target_network_frequency: int = 8_000  # steps between copies to the target (M, counted in steps)
    start_e: float = 1.0  # the chance of a random action at step 0 (epsilon)
    end_e: float = 0.1  # the final chance of a random action
    exploration_steps: int = 1_000_000  # steps from start-e to end-e

    m: int = 5  # targets in the history (m)
    lam: float = 0.1  # regularization, relative to the mean of the residuals' Gram matrix (lambda)
    beta: float = 0.05  # the share of Q_i itself in the progressive update (beta)
    raa_batch_size: int = 128  # transitions on which alpha is solved (N_A)
    restart_period: int = 5_000  # updates between checks for a restart (T_r); 0: never
    share_sample: bool = True  # let one sample serve several updates while the targets stand still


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


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        """Sends batches to oneDNN on AVX-512 CPUs: twice as fast on AMD's. For second derivatives, use nn.Linear."""
        fast = x.is_cpu and x.ndim == 2 and len(x) > 1 and torch.backends.cpu.get_cpu_capability() == "AVX512"
        return super().forward(x.to_mkldnn()).to_dense() if fast else super().forward(x)


def pixels(stacks: Tensor) -> Tensor:
    """uint8 [N, 4, 84, 84] to floats in [0, 1], stored channels-last, where convolutions run fastest."""
    return torch.stack(stacks.unbind(1), dim=3).permute(0, 3, 1, 2).float().div_(255)


class DuelingNetwork(nn.Module):
    def __init__(self, actions: int) -> None:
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
        self.value = nn.Sequential(Linear(3136, 512), nn.ReLU(inplace=True), nn.Linear(512, 1))
        self.advantage = nn.Sequential(Linear(3136, 512), nn.ReLU(inplace=True), nn.Linear(512, actions))

    def forward(self, obs: Tensor) -> Tensor:
        """Every action's value, [N, actions]."""
        features = self.features(obs)
        advantage = self.advantage(features)
        return self.value(features) + advantage - advantage.mean(dim=1, keepdim=True)


class ReplayBuffer:
    """Stores each frame once. A transition lists the numbers of its 5 frames: obs is the first 4, next_obs the last."""

    def __init__(self, capacity: int) -> None:
        self.frames = np.zeros((capacity, 84, 84), np.uint8)
        self.rows = np.zeros((capacity, 8), np.int64)  # 5 frame numbers, action, reward, terminal
        self.stack: list[int] = []  # the frame numbers of the last next_obs
        self.frames_added, self.added, self.oldest = 0, 0, 0

    def add_frame(self, stack: np.ndarray) -> int:
        self.frames[self.frames_added % len(self.frames)] = stack[-1]
        self.frames_added += 1
        return self.frames_added - 1

    def add(self, obs: np.ndarray, action: int, reward: float, next_obs: np.ndarray, terminal: bool) -> None:
        capacity = len(self.frames)
        if not np.array_equal(obs, self.frames[[number % capacity for number in self.stack]]):
            self.stack = [self.add_frame(obs)] * 4  # a new game, which starts on 4 copies of one frame
        numbers = [*self.stack, self.add_frame(next_obs)]
        self.rows[self.added % capacity] = [*numbers, action, reward, terminal]
        self.stack, self.added = numbers[1:], self.added + 1
        while self.rows[self.oldest % capacity, 0] < self.frames_added - capacity:  # it lost a frame to the ring
            self.oldest += 1

    def sample(self, size: int, device: torch.device) -> tuple[Tensor, ...]:
        rows = self.rows[torch.randint(self.oldest, self.added, (size,)).numpy() % len(self.rows)]
        frames = torch.from_numpy(self.frames[rows[:, :5] % len(self.frames)]).to(device)
        action, reward, terminal = torch.from_numpy(rows[:, 5:]).to(device).T
        return frames[:, :4], action[:, None], reward, frames[:, 1:], terminal


def rmsprop(parameters: list[nn.Parameter], learning_rate: float) -> torch.optim.Optimizer:
    """RMSprop (alpha 0.95, eps 0.01) on Adam's fused kernel: no momentum, and a step count past any bias correction."""
    adam = torch.optim.Adam(parameters, learning_rate, betas=(0.0, 0.95), eps=0.01, fused=True)
    for p in parameters:
        adam.state[p] = {"step": p.new_tensor(1e3), "exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
    return adam


class Agent:
    def __init__(self, env: gym.Env, args: Args, device: torch.device) -> None:
        self.args, self.device, self.actions = args, device, gym.spaces.flatdim(env.action_space)
        self.buffer = ReplayBuffer(min(args.buffer_size, 2 * args.total_timesteps))  # at most 2 frames a step
        self.policy = DuelingNetwork(self.actions).to(device)  # the online Q-network
        self.history = [copy.deepcopy(self.policy) for _ in range(args.m)]  # the targets, oldest first
        self.restart = AdaptiveRestart(args.m, args.restart_period)
        self.minibatches: list[tuple[Tensor, Tensor, Tensor]] = []  # what is left of the last sample
        self.optimizer = rmsprop(list(self.policy.parameters()), args.learning_rate)
        self.metrics: dict[str, Tensor | float] = {}  # all that is put here is logged

    @torch.no_grad()
    def act(self, obs: np.ndarray, epsilon: float = 0.05) -> int:
        if torch.rand(()) < epsilon:
            return int(torch.randint(self.actions, ()))
        return int(self.policy(pixels(torch.from_numpy(obs[None]).to(self.device))).argmax())

    def explore(self, obs: np.ndarray, step: int) -> int:
        epsilon = np.interp(step, [0, self.args.exploration_steps], [self.args.start_e, self.args.end_e])
        return self.act(obs, epsilon if step > self.args.learning_starts else 1.0)

    def update(self, step: int) -> None:
        depth = self.restart.depth
        if step % self.args.train_frequency == 0:
            obs, action, y = self.minibatch()
            self.metrics |= self.update_critic(obs, action, y)
            self.restart.record(self.metrics["raa/residual"])
            self.metrics["raa/restarts"] = self.restart.restarts
        if step % self.args.target_network_frequency == 0:
            self.move_targets()
        if step % self.args.target_network_frequency == 0 or self.restart.depth != depth:
            self.minibatches.clear()  # other targets scored them

    def minibatch(self) -> tuple[Tensor, ...]:
        """(obs, action, y) for one update. The history scores a sample once; its minibatches then serve in turn."""
        if not self.minibatches:
            sample = self.buffer.sample(self.args.raa_batch_size, self.device)
            y, metrics = self.targets(self.history[-self.restart.depth :], *sample)
            self.metrics |= metrics
            obs, action, n = sample[0], sample[1], self.args.batch_size
            count = len(y) // n if self.args.share_sample else 1
            self.minibatches = list(zip(obs.split(n), action.split(n), y.split(n), strict=True))[:count]
        return self.minibatches.pop(0)

    @torch.no_grad()
    def targets(self, history: list, *sample: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        obs, action, reward, next_obs, terminated = sample
        obs, next_obs = pixels(obs), pixels(next_obs)
        q = torch.stack([target(obs).gather(1, action)[:, 0] for target in history])
        next_q = torch.stack([target(next_obs).amax(dim=1) for target in history])
        tq = reward + self.args.gamma * (1 - terminated) * next_q
        alpha = anderson_coefficients(tq - q, self.args.lam)
        y = progressive_target(q, tq, alpha, self.args.beta)
        unmixed = self.args.beta * q[-1] + (1 - self.args.beta) * tq[-1]  # y from the newest target alone
        return y, {
            "raa/alpha_newest": alpha[-1],
            "raa/alpha_norm": alpha.norm(),
            "raa/residual": F.mse_loss(q[-1], tq[-1]),
            "raa/target_shift": y.dist(unmixed) / tq[-1].dist(q[-1]),
        }

    def update_critic(self, obs: Tensor, action: Tensor, y: Tensor) -> dict[str, Tensor]:
        q = self.policy(pixels(obs)).gather(1, action)[:, 0]
        loss = F.huber_loss(q, y, reduction="sum")  # beside RMSprop's eps, a mean would shrink steps up to 32x
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"losses/td_loss": loss.detach() / len(y), "losses/q_values": q.detach().mean()}

    def move_targets(self) -> None:
        self.history[0].load_state_dict(self.policy.state_dict())
        self.history.append(self.history.pop(0))  # the oldest target has become the newest


def train(args: Args) -> Path:
    """Trains, or continues the run in args.run_dir, and returns the run folder."""
    with Run() as run:
        env, agent, obs = run.start(args)
        for step in run.steps():
            action = agent.explore(obs, step)
            next_obs, reward, terminated, truncated, info = env.step(action)
            # Only learning sees clipped rewards, and a lost life as an ending.
            agent.buffer.add(obs, action, np.sign(float(reward)), next_obs, terminated or info["life_lost"])
            obs = env.reset()[0] if terminated or truncated else next_obs
            if step > args.learning_starts:
                agent.update(step)
            run.record(step, info)
    return run.dir


# The algorithm ends here. Below are the environment, evaluation, logging and the command line.


class LivesAndFire(gym.Wrapper):
    """Reports a lost life as info["life_lost"] and plays on. Presses FIRE, where it exists, to start each life."""

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        actions = self.get_wrapper_attr("get_action_meanings")()
        self.fire = actions.index("FIRE") if "FIRE" in actions else None
        obs, info = self.env.reset(**kwargs)
        if self.fire is not None:
            obs, _, terminated, truncated, info = self.env.step(self.fire)
            if terminated or truncated:
                return self.reset()
        self.lives = info["lives"]
        return obs, info

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        life_lost, bonus = info["lives"] < self.lives, 0.0
        if life_lost and self.fire is not None and not (terminated or truncated):
            obs, bonus, terminated, truncated, info = self.env.step(self.fire)  # type: ignore[assignment]
        self.lives = info["lives"]
        return obs, float(reward) + bonus, terminated, truncated, info | {"life_lost": life_lost}


def make_env(env_id: str, seed: int, **kwargs: Any) -> gym.Env:
    """The game under DeepMind's protocol, as stacks of 4 grey 84x84 frames. An episode is a whole game, unclipped."""
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    warnings.filterwarnings("ignore", ".*is out of date")  # or it would precede an error's one line
    try:
        env = gym.make(env_id, frameskip=1, obs_type="grayscale", **kwargs)
    except (gym.error.Error, ImportError, ValueError) as error:
        stop(f"--env-id {env_id}: {error}")
    except TypeError:  # it has no frameskip
        stop(f"--env-id {env_id}: not Atari (use td3_continuous.py, or for discrete actions examples/cartpole.py)")
    has_noop = "NOOP" in env.get_wrapper_attr("get_action_meanings")()
    env = gym.wrappers.AtariPreprocessing(env, noop_max=30 if has_noop else 0)
    env = gym.wrappers.FrameStackObservation(LivesAndFire(env), 4)
    env = gym.wrappers.RecordEpisodeStatistics(env, stats_key="totals")  # the task may set info["episode"] itself
    env.reset(seed=seed)
    return env


def evaluate(agent: Agent, env: gym.Env, episodes: int) -> list[float]:
    returns = [0.0] * episodes
    for episode in tqdm(range(episodes), "evaluating", leave=False, delay=1):
        obs, _ = env.reset()
        for _ in range(getattr(env.spec, "max_episode_steps", None) or 27_000):  # Atari's limit, if it has none
            obs, reward, terminated, truncated, _ = env.step(agent.act(obs))
            returns[episode] += float(reward)
            if terminated or truncated:
                break
    return returns


class Run(ExitStack):
    def start(self, args: Args) -> tuple[gym.Env, Agent, np.ndarray]:
        """Seeds and builds everything, opens the run folder, and gives the observation to go on from."""
        check_flags(args)
        for seed in (torch.manual_seed, np.random.seed, random.seed):  # an environment may draw from any of them
            seed(args.seed)
        torch.set_num_threads(args.threads)
        torch.backends.cudnn.deterministic = args.torch_deterministic
        torch.empty(8_000_000)  # having freed a block this large, glibc keeps activations' memory between updates
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        self.args, self.step, self.env = args, 0, self.enter_context(make_env(args.env_id, args.seed))
        self.agent = Agent(self.env, args, self.device)
        name = f"{args.env_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
        self.dir = Path(args.run_dir or "runs/" + name.replace("/", "-").replace(":", "-"))
        self.config: dict = {"script": Path(__file__).stem, "flags": vars(args), "device": str(self.device)}
        self.config["source"] = hashlib.sha256(Path(__file__).read_text("utf-8").encode()).hexdigest()[:12]
        self.config["versions"] = {package.__name__: package.__version__ for package in (torch, np, gym, ale_py)}
        if raa_utils:  # resumes, adds checkpoints to this class's methods, and on a GPU graphs the agent's
            obs = raa_utils.attach(self, graphed=["policy", "targets", "update_critic"])
        elif any((self.dir / name).exists() for name in ("config.json", "metrics.csv", "model.pt", "checkpoint.pt")):
            stop(f"--run-dir {self.dir} already holds a run, and to continue one this script needs raa_utils")
        else:
            self.dir.mkdir(parents=True, exist_ok=True)
            (self.dir / "config.json").write_text(json.dumps(self.config, indent=2, default=str))
            (self.dir / "metrics.csv").write_text("global_step,metric,value\n")
            print(f"Training on {self.device} in {self.dir} from step 0. No checkpoints until raa_utils/ is copied in")
            obs, _ = self.env.reset()
        if args.track:
            import wandb

            details: dict = {"name": self.dir.name, "config": vars(args), "id": self.config.get("id")}
            self.wandb = wandb.init(args.wandb_entity, args.wandb_project_name, resume="allow", **details)
            self.wandb.define_metric("*", step_metric="global_step")  # wandb's own step cannot go back on resume
            self.push(lambda kind, *_: self.wandb.finish(exit_code=int(kind is not None)))
        return self.env, self.agent, obs

    def steps(self) -> tqdm:
        self.timed = self.step, time.monotonic()
        steps = range(self.step + 1, self.args.total_timesteps + 1)
        return self.enter_context(tqdm(steps, initial=self.step, total=steps.stop - 1, miniters=1, mininterval=1))

    def record(self, step: int, info: dict[str, Any]) -> None:
        self.step, args, now = step, self.args, time.monotonic()
        if totals := info.get("totals"):
            self.log({"charts/episodic_return": totals["r"], "charts/episodic_length": totals["l"]})
        if step % 100 == 0:
            if step > args.learning_starts:
                self.log(self.agent.metrics | {"charts/SPS": (step - self.timed[0]) / (now - self.timed[1])})
            self.timed = step, now
        if args.eval_frequency and step % args.eval_frequency == 0:
            self.evaluate()
        if step % 10_000 == 0 or step == args.total_timesteps:
            self.save()

    def log(self, metrics: dict[str, Any]) -> None:
        metrics = {name: finite(float(x), name) if name.endswith("loss") else float(x) for name, x in metrics.items()}
        with open(self.dir / "metrics.csv", "a", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows((self.step, k, f"{x:.9g}") for k, x in metrics.items())
        if self.args.track:
            self.wandb.log({"global_step": self.step, **metrics})

    def evaluate(self) -> None:  # training draws the same numbers with and without it
        states = torch.get_rng_state(), np.random.get_state(), random.getstate()
        with make_env(self.args.env_id, self.args.seed + self.step) as env:
            score = np.mean(evaluate(self.agent, env, self.args.eval_episodes))
        for restore, state in zip([torch.set_rng_state, np.random.set_state, random.setstate], states, strict=True):
            restore(state)  # type: ignore[operator]
        self.log({"eval/episodic_return": score})
        self.save()
        tqdm.write(f"Step {self.step:,}: evaluation return {score:.5g}")
        self.timed = self.step, time.monotonic()

    def save(self) -> None:
        finite(nn.utils.get_total_norm(self.agent.policy.parameters(), np.inf).item(), "a weight")
        with open(self.dir / "model.pt.partial", "wb") as file:
            torch.save(self.agent.policy.state_dict(), file)
        Path(file.name).replace(self.dir / "model.pt")  # whole or not at all

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if kind is KeyboardInterrupt and not raa_utils and hasattr(self, "timed"):  # once steps have begun
            self.save()
            stop(f"Stopped after step {self.step}. The model is in {self.dir}", 130)
        if kind is FloatingPointError:
            stop(f"Stopped after step {self.step}: {error}. What was saved before is untouched.", 1)
        if isinstance(error, MemoryError):
            stop(f"Too little memory for --buffer-size: {error}")


def stop(message: str, status: int = 2) -> NoReturn:
    tqdm.write(" ".join(message.split()), file=sys.stderr)
    raise SystemExit(status)


def finite(value: Any, name: str) -> Any:
    if not np.isfinite(value).all():
        raise FloatingPointError(f"{name} is NaN or infinite")
    return value


def check_flags(args: Args) -> None:
    def within(low: float, high: float, *names: str) -> None:
        for name in names:
            if not low <= (value := getattr(args, name)) <= high or value == np.inf:
                stop(f"--{name.replace('_', '-')} must be a finite number in [{low}, {high}], not {value}")

    within(0, 2**32 - 1, "seed")
    within(0, np.inf, "eval_frequency", "checkpoint_minutes", "learning_starts", "learning_rate")
    within(1, np.inf, "threads", "eval_episodes", "total_timesteps", "batch_size")
    within(1, np.inf, "train_frequency", "target_network_frequency", "exploration_steps")
    within(5, np.inf, "buffer_size")  # the frames of one transition
    within(0, 1, "gamma", "start_e", "end_e")
    within(1, np.inf, "m")
    within(0, np.inf, "lam", "restart_period")
    within(args.batch_size, np.inf, "raa_batch_size")
    within(0, 0.999999, "beta")  # at 1, no reward would reach the target


def integer(words: list[str]) -> int:
    return int(number if (number := float(words[0])).is_integer() else words[0])  # 1e6 too


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as Ctrl-C does
    count = tyro.constructors.PrimitiveConstructorSpec(1, "INT", integer, lambda x: type(x) is int, lambda x: [str(x)])
    with (registry := tyro.constructors.ConstructorRegistry()):
        registry.primitive_rule(lambda flag: count if flag.type is int else None)
        args = tyro.cli(Args, description=__doc__)
        train(tyro.cli(Args, default=raa_utils.stored_flags(args)) if raa_utils else args)
