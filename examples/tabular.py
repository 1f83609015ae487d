"""Anderson acceleration on tabular MDPs: value iteration (section 3.2) and policy iteration (section 4.1).

With m = 1 each solver is its plain form. The weights come from the same function that the deep agents use.

Run: python examples/tabular.py
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch
import tyro
from matplotlib.axes import Axes

sys.path.insert(0, str(Path(__file__).parents[1]))
from raa_td3_continuous import anderson_coefficients

TOLERANCE = 1e-8
MAX_ITERATIONS = 5_000
NOISY_ITERATIONS = 30
NOISE_LEVELS = (1e-4, 1e-3, 1e-2, 1e-1)  # s.d. of the noise on each backup


@dataclass
class MDP:
    transitions: np.ndarray  # [S, A, S]; a row sums to less than 1 where the episode may end
    rewards: np.ndarray  # [S, A]
    gamma: float = 0.99

    def backup(self, v: np.ndarray) -> np.ndarray:
        """The Bellman backup, [S] -> [S, A]."""
        return self.rewards + self.gamma * (self.transitions @ v)

    def evaluate_policy(self, policy: np.ndarray) -> np.ndarray:
        """A policy's exact values, [S] -> [S]."""
        states = np.arange(len(policy))
        matrix = np.eye(len(policy)) - self.gamma * self.transitions[states, policy]
        return np.linalg.solve(matrix, self.rewards[states, policy])

    @cached_property
    def optimal_values(self) -> np.ndarray:
        """V*, [S], by exact policy iteration."""
        v = self.evaluate_policy(self.rewards.argmax(axis=1))
        while True:
            next_v = self.evaluate_policy(self.backup(v).argmax(axis=1))
            if next_v.sum() <= v.sum() + 1e-12:
                return v
            v = next_v


def make_random_mdp(seed: int, state_count: int = 100, action_count: int = 4, successor_count: int = 3) -> MDP:
    rng = np.random.default_rng(seed)
    transitions = np.zeros((state_count, action_count, state_count))
    for row in transitions.reshape(-1, state_count):
        probabilities = rng.dirichlet(np.ones(successor_count))
        successors = rng.choice(state_count, successor_count, replace=False)
        row[successors] = probabilities
    return MDP(transitions, rng.random((state_count, action_count)))


def make_frozen_lake() -> MDP:
    mdp = MDP(np.zeros((64, 4, 64)), np.zeros((64, 4)))
    for state, actions in gym.make("FrozenLake8x8-v1").get_wrapper_attr("P").items():
        for action, outcomes in actions.items():
            for probability, successor, reward, terminated in outcomes:
                mdp.transitions[state, action, successor] += probability * (not terminated)
                mdp.rewards[state, action] += probability * reward
    return mdp


class Estimate(NamedTuple):
    values: np.ndarray  # [S] or [S, A]
    residual: np.ndarray  # the same shape


def combine_history(history: deque[Estimate], lam: float) -> np.ndarray:
    """The Anderson combination of the values, with the weights that best cancel the residuals, Eq. (14)."""
    if len(history) == 1:
        return history[0].values
    values = np.stack([estimate.values for estimate in history])
    residuals = np.stack([estimate.residual.ravel() for estimate in history])
    alpha = anderson_coefficients(torch.from_numpy(residuals), lam).numpy()
    return np.tensordot(alpha, values, axes=1)


def value_iteration(mdp: MDP, m: int, lam: float, noise: float = 0.0, seed: int = 0) -> Iterator[np.ndarray]:
    """Yields V <- sum_i alpha_i T V_i, Eq. (5). Noise on the backups models approximation error."""
    rng = np.random.default_rng(seed)
    v = np.zeros(len(mdp.rewards))
    history: deque[Estimate] = deque(maxlen=m)
    while True:
        tv = mdp.backup(v).max(axis=1) + noise * rng.standard_normal(len(v))
        history.append(Estimate(tv, tv - v))
        v = combine_history(history, lam)
        yield v


def policy_iteration(mdp: MDP, m: int, lam: float, sweeps: int | None = None) -> Iterator[np.ndarray]:
    """Yields the values of policies greedy for sum_i alpha_i Q_i, evaluated exactly or by that many sweeps."""
    states = np.arange(len(mdp.rewards))
    q = np.zeros_like(mdp.rewards)
    history: deque[Estimate] = deque(maxlen=m)
    while True:
        policy = q.argmax(axis=1)  # Eq. (11)
        if sweeps:
            for _ in range(sweeps):
                q = mdp.backup(q[states, policy])  # Eq. (12)
        else:
            q = mdp.backup(mdp.evaluate_policy(policy))
        v = q.max(axis=1)
        yield v
        history.append(Estimate(q, mdp.backup(v) - q))
        q = combine_history(history, lam)


SOLVERS: dict[str, Callable[[MDP, int, float], Iterator[np.ndarray]]] = {
    "value iteration": value_iteration,
    "policy iteration, 5 sweeps": partial(policy_iteration, sweeps=5),
    "policy iteration, exact": policy_iteration,
}


def compute_errors(mdp: MDP, values: Iterator[np.ndarray], max_iterations: int = MAX_ITERATIONS) -> list[float]:
    """max |V - V*| after each iteration, until it is below TOLERANCE."""
    errors = []
    for v in islice(values, max_iterations):
        errors.append(np.abs(v - mdp.optimal_values).max())
        if errors[-1] < TOLERANCE:
            break
    return errors


def compute_noisy_error(mdps: list[MDP], m: int, lam: float, noise: float) -> float:
    """The median error of value iteration after NOISY_ITERATIONS."""
    final_errors = []
    for seed, mdp in enumerate(mdps):
        values = value_iteration(mdp, m, lam, noise, seed)
        final_errors.append(compute_errors(mdp, values, NOISY_ITERATIONS)[-1])
    return float(np.median(final_errors))


def print_iteration_counts(title: str, mdps: list[MDP], m: int, lam: float) -> None:
    print(f"\n{title:28}{'plain':>20}{'Anderson':>20}")
    for name, solver in SOLVERS.items():
        row = f"{name:28}"
        for depth in (1, m):
            counts = [len(compute_errors(mdp, solver(mdp, depth, lam))) for mdp in mdps]
            row += f"{np.median(counts):g} ({min(counts)}-{max(counts)})".rjust(20)
        print(row)


def plot_convergence(axes: Axes, mdp: MDP, m: int, lam: float) -> None:
    for index, (name, solver) in enumerate(SOLVERS.items()):
        plain_errors = compute_errors(mdp, solver(mdp, 1, lam))
        anderson_errors = compute_errors(mdp, solver(mdp, m, lam))
        axes.loglog(np.arange(len(plain_errors)) + 1, plain_errors, f"C{index}:")
        axes.loglog(np.arange(len(anderson_errors)) + 1, anderson_errors, f"C{index}-", label=name)
    axes.set(title="Anderson (solid) and plain (dotted), first random MDP", ylim=(TOLERANCE, 1e3))
    axes.set(xlabel="iteration", ylabel="max |V - V*|")
    axes.legend(fontsize="small")


def plot_noise_sensitivity(axes: Axes, mdps: list[MDP], m: int) -> None:
    lams = np.logspace(-8, 0, 17)
    for index, noise in enumerate(NOISE_LEVELS, start=len(SOLVERS)):
        errors = [compute_noisy_error(mdps, m, lam, noise) for lam in lams]
        axes.loglog(lams, errors, f"C{index}.-", label=f"noise {noise:g}")
    plain_error = compute_noisy_error(mdps, m=1, lam=0, noise=0)
    axes.axhline(plain_error, color="black", linestyle=":", label="plain, no noise")
    axes.set(title=f"Noisy value iteration, median of {len(mdps)} MDPs")
    axes.set(xlabel="lam", ylabel=f"error after {NOISY_ITERATIONS} iterations")
    axes.legend(fontsize="small")


def main(m: int = 5, lam: float = 1e-3, mdps: int = 10, out: Path = Path("tabular.png")) -> None:
    """Prints each solver's iterations to the tolerance, and plots the error against the iteration and against lam.

    Args:
        m: estimates in the history
        lam: the regularization for the table and the left panel
        mdps: the number of random MDPs, seeded from 1
        out: the figure's path
    """
    if min(m, mdps) < 1 or not lam >= 0:
        sys.exit("--m and --mdps must be at least 1, and --lam at least 0")
    torch.set_num_threads(1)
    random_mdps = [make_random_mdp(seed) for seed in range(1, mdps + 1)]

    print(f"Iterations to an error of {TOLERANCE}, median (min-max); {MAX_ITERATIONS} means not reached")
    print_iteration_counts(f"{mdps} random MDPs", random_mdps, m, lam)
    print_iteration_counts("FrozenLake 8x8", [make_frozen_lake()], m, lam)

    figure, (left_axes, right_axes) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    plot_convergence(left_axes, random_mdps[0], m, lam)
    plot_noise_sensitivity(right_axes, random_mdps, m)
    figure.savefig(out, dpi=110)
    print(f"\nWrote {out}")


if __name__ == "__main__":
    tyro.cli(main)
