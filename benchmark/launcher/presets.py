"""The experiments that sweep.py knows by name."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Grid:
    scripts: tuple[str, ...] = ()
    env_ids: tuple[str, ...] = ()
    seeds: int = 1  # the last seed
    variants: tuple[str, ...] = ("",)
    flags: tuple[str, ...] = ()  # flag lists common to the variants; a later one overrides an earlier one
    steps_by_env: dict[str, str] = field(default_factory=dict)  # replaces a script's default total_timesteps


MUJOCO = Grid(("raa_td3_continuous",), ("HalfCheetah-v4", "Hopper-v4", "Walker2d-v4", "Ant-v4"), 7)
GAMES = tuple(f"{game}NoFrameskip-v4" for game in ("Breakout", "Enduro", "Qbert", "SpaceInvaders"))
ATARI = Grid(("raa_dqn_atari",), GAMES, 5, steps_by_env={GAMES[0]: "7500000"})  # the paper doubles Breakout's
TD3_PAIR = ("td3_continuous", "raa_td3_continuous")
DQN_PAIR = ("dqn_atari", "raa_dqn_atari")
WALKER = replace(MUJOCO, env_ids=("Walker2d-v4",))
ABLATIONS = ("", "beta=0", "restart-period=0", "beta=0,restart-period=0")
SHORT_ATARI_FLAGS = "learning-starts=10000,exploration-steps=50000,target-network-frequency=1000,eval-frequency=25000"
WITHOUT_RAA = "m=1,beta=0,raa-batch-size=64"
CARTPOLE_VARIANTS = (f"{WITHOUT_RAA},target-network-frequency=5000", WITHOUT_RAA, "", "lam=0.001", "lam=1e9")
ACROBOT_VARIANTS = (f"{WITHOUT_RAA},target-network-frequency=500", WITHOUT_RAA, "", "lam=0.001", "lam=1e9")
ACROBOT_FLAGS = "train-frequency=1,restart-period=250,target-network-frequency=100"
PENDULUM_FLAGS = "total-timesteps=10000,learning-starts=1000,eval-frequency=500"
PENDULUM = Grid(("raa_td3_continuous",), ("Pendulum-v1",), 20, flags=(PENDULUM_FLAGS,))
QBERT = Grid(("raa_dqn_atari", "dqn_atari"), ("QbertNoFrameskip-v4",), 1, flags=("total-timesteps=1e6",))

# The empty variant is the defaults; presets that include it share those runs.
PRESETS = {
    "figure1": [replace(MUJOCO, scripts=TD3_PAIR), replace(ATARI, scripts=DQN_PAIR)],
    "figure2": [replace(ATARI, variants=("lam=0.001", "lam=0.01", "", "lam=1"))],
    "figure3": [replace(MUJOCO, variants=ABLATIONS)],
    "figure4": [replace(WALKER, variants=("m=1", "m=3", "", "m=7", "m=9"))],
    "figure5": [replace(WALKER, scripts=TD3_PAIR, variants=("learning-rate=0.0001", "", "learning-rate=0.01"))],
    "figure6": [replace(MUJOCO, variants=("", "lam=0.01", "lam=0.1", "lam=1"))],
    "figure7": [replace(ATARI, variants=ABLATIONS)],
    "uniform": [replace(grid, variants=("", "lam=1e9")) for grid in (MUJOCO, ATARI)],
    "target-period": [ATARI, replace(ATARI, scripts=("dqn_atari",), variants=("", "target-network-frequency=8000"))],
    "classic": [
        Grid(("cartpole",), ("CartPole-v1",), 20, CARTPOLE_VARIANTS),
        Grid(("cartpole",), ("Acrobot-v1",), 20, ACROBOT_VARIANTS, (ACROBOT_FLAGS,)),
    ],
    "pendulum": [
        replace(PENDULUM, scripts=("td3_continuous",), variants=("", "tau=0.02")),
        replace(PENDULUM, variants=("", "m=1", "lam=1e9")),
    ],
    "headline": [
        QBERT,
        replace(QBERT, scripts=("dqn_atari",), variants=("target-network-frequency=8000",)),
        Grid(("raa_td3_continuous", "td3_continuous"), ("HalfCheetah-v4",), 3),
    ],
    "short": [
        Grid(TD3_PAIR, ("HalfCheetah-v4",), 5, ("total-timesteps=100000",)),
        Grid(TD3_PAIR, ("Hopper-v4",), 3, ("total-timesteps=200000",)),
        Grid(DQN_PAIR, GAMES[:1], 1, (f"total-timesteps=200000,{SHORT_ATARI_FLAGS}",)),
    ],
}
