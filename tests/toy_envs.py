"""Small environments with known answers. Import as toy_envs:Name-v0."""

import random
import signal
import time

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from gymnasium.wrappers import ClipReward, NormalizeObservation, NormalizeReward


class Toy(gym.Env):
    """observe takes the episode's time step; reward takes the action and the number of steps in all episodes."""

    def __init__(
        self, observe=lambda t: [t], reward=lambda a, n: 1.0, terminate_at=None, observations=None, actions=None
    ):
        self.observation_space = observations or Box(-np.inf, np.inf, (1,), np.float64)
        self.action_space = actions or Box(-1, 1, (1,), np.float64)
        self.observe = observe
        self.reward = reward
        self.terminate_at = terminate_at
        self.time_step = 0
        self.step_count = [0]  # in a list, because a resume compares numeric attributes

    def observation(self):
        value = self.observe(self.time_step)
        return value if isinstance(value, dict) else np.asarray(value, self.observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time_step = 0
        return self.observation(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time_step += 1
        self.step_count[0] += 1
        terminated = self.time_step == self.terminate_at
        return self.observation(), self.reward(action, self.step_count[0]), terminated, False, {}


def register(name, max_episode_steps=5, constructor=Toy, **kwargs):
    def construct(**env_kwargs):
        return constructor(**kwargs, **env_kwargs)

    gym.register(f"{name}-v0", construct, max_episode_steps=max_episode_steps, disable_env_checker=True)


ASYMMETRIC_BOX = Box(np.float32([0, -5, 10]), np.float32([1, 5, 20]))
BEST_ACTION = np.array([0.75, -2.5, 15])
FLOAT64_MAX = np.finfo(np.float64).max

register("Counter", 7)
register("BothEnds", terminate_at=5)
register("Constant", observe=lambda t: [1])
register("Endless", None, observe=lambda t: [np.sin(t)])
register(
    "Asymmetric",
    actions=ASYMMETRIC_BOX,
    terminate_at=1,
    reward=lambda a, n: -(((a - BEST_ACTION) / [0.5, 5, 5]) ** 2).sum(),
)
register("Unbounded", actions=Box(-np.inf, np.inf, (1,)))
register("Matrix", observations=Box(0, 9, (2, 3)), actions=Box(-2, 2, (2, 2)), observe=lambda t: np.full((2, 3), t))
register("Dict", observations=Dict(a=Box(0, 9, (2,)), b=Discrete(6)), observe=lambda t: {"a": np.ones(2) * t, "b": t})
register("NanReward", None, reward=lambda a, n: np.nan if n == 123 else 1.0)
register("NanObservation", None, observe=lambda t: [np.nan if t == 123 else 0])
register("HugeReward", reward=lambda a, n: 1e30)
register("HugeBounds", observations=Box(-FLOAT64_MAX, FLOAT64_MAX, (1,), np.float64), reward=lambda a, n: np.ones(1))
register("Sequence", observations=Sequence(Discrete(2)))


class Noisy(Toy):
    """Draws its observations and rewards from one generator."""

    def __init__(self, draw, **kwargs):
        super().__init__(observe=lambda t: [t + draw(self)], reward=lambda a, n: draw(self), **kwargs)
        self.rng = np.random.default_rng(7)


class WithRandomState(Noisy):
    """Has a RandomState for np_random, as dm_control does."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.RandomState(seed)
        return super().reset()


class WithoutGenerator(Toy):
    @property
    def np_random(self):
        raise NotImplementedError("np_random is not supported")


register("Numpy", 7, Noisy, draw=lambda env: np.random.rand())
register("Python", 7, Noisy, draw=lambda env: random.random())
register("Torch", 7, Noisy, draw=lambda env: 0 if env.time_step else torch.rand(()).item())
register("OwnGenerator", 7, Noisy, draw=lambda env: env.rng.random())
register("ObservationSpace", 7, Noisy, draw=lambda env: env.observation_space.sample()[0])
register("ActionSpace", 7, Noisy, draw=lambda env: env.action_space.sample()[0] if env.time_step else 0)
register("RandomState", 7, WithRandomState, draw=lambda env: env.np_random.rand())
register("WithoutGenerator", 7, WithoutGenerator)


class EpisodeCounter(Toy):
    """Counts its episodes, and adds the count to its observations from time step visible_from."""

    def __init__(self, visible_from):
        super().__init__(observe=lambda t: [t + 100 * self.episode_count * (t >= visible_from)])
        self.episode_count = 0

    def reset(self, **kwargs):
        self.episode_count += 1
        return super().reset(**kwargs)


register("EpisodeCounter", 7, EpisodeCounter, visible_from=0)
register("LateEpisodeCounter", 7, EpisodeCounter, visible_from=6)
register("HiddenEpisodeCounter", 7, EpisodeCounter, visible_from=99)


class Goal(Toy):
    """Pays its goal on each step. It draws the goal once: in __init__, or else at its first reset."""

    def __init__(self, draw=None):
        super().__init__(reward=lambda a, n: self.goal)
        self.goal = draw and draw(self)

    def reset(self, **kwargs):
        result = super().reset(**kwargs)
        self.goal = self.goal or 100 * self.np_random.random()
        return result


GOAL_SOURCES = {
    "GoalAtFirstReset": None,
    "GoalFromNumpy": lambda env: 100 * np.random.rand(),
    "GoalFromPython": lambda env: 100 * random.random(),
    "GoalFromTorch": lambda env: 100 * torch.rand(()).item(),
    "GoalFromNpRandom": lambda env: 100 * env.np_random.random(),
    "GoalFromNewGenerator": lambda env: 100 * np.random.default_rng().random(),
}
for goal_name, goal_source in GOAL_SOURCES.items():
    register(goal_name, 5, Goal, draw=goal_source)
register("RequiresArgument", 5, lambda payoff, seed=0: Toy(reward=lambda a, n: payoff + seed))


class OwnStatistics(Toy):
    def step(self, action):
        return *super().step(action)[:4], {"episode": {"r": -1, "l": -1}}


register("OwnStatistics", 5, OwnStatistics)


def make_normalized_env(normalize_rewards):
    """Raw observations are near 1000, and the best action is 0.5."""
    env = Noisy(lambda env: 1000 + 9 * env.np_random.random())
    env.reward = lambda action, _: -abs(action[0] - 0.5)
    env = NormalizeObservation(env)
    return NormalizeReward(env) if normalize_rewards else env


register("NormalizedObs", 7, make_normalized_env, normalize_rewards=False)
register("NormalizedObsAndReward", 7, make_normalized_env, normalize_rewards=True)
register("NormalizedReward", 50, lambda: NormalizeReward(Toy()))
register("NormalizedAndClippedReward", 50, lambda: ClipReward(NormalizeReward(Toy()), -0.5, 0.5))

STEP_HOOKS = []  # Hooked-v0 calls each of these on every step, with itself


class Hooked(Noisy):
    def step(self, action):
        for hook in STEP_HOOKS:
            hook(self)
        return super().step(action)


def block_at_step_150(action, step_count):
    if step_count == 150:
        print("blocked", flush=True)
        signal.raise_signal(signal.SIGTERM)
        time.sleep(60)
    return 1.0


register("Hooked", 7, Hooked, draw=lambda env: np.random.rand())
register("Blocking", reward=block_at_step_150)
