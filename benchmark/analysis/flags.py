"""Classifies the scripts' flags, for the analysis and for the launcher."""

import json
import re
from typing import Any

EXECUTION_FLAGS = re.compile(
    "run_dir|cuda|cudagraphs|force_cudagraphs|torch_deterministic|threads|track|wandb_.*|checkpoint_minutes"
)
RAA_FLAGS = {"m", "lam", "beta", "raa_batch_size", "restart_period", "share_sample"}


def is_execution_flag(name: str) -> bool:
    """Whether the flag controls only how a run is executed, so that runs that differ in it are comparable."""
    return EXECUTION_FLAGS.fullmatch(name) is not None


def parse_env_kwargs(text: str) -> dict[str, Any]:
    """The value of --env-kwargs, sorted by keyword."""
    env_kwargs = json.loads(text)
    if not isinstance(env_kwargs, dict):
        raise ValueError(f"env_kwargs must be a JSON object, not {text}")
    return dict(sorted(env_kwargs.items()))


def format_value(value: Any) -> str:
    """The same text for equal numbers, such as 1 and 1.0."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e9:
        return str(int(value))
    if isinstance(value, float) and float(f"{value:g}") == value:
        return f"{value:g}"
    return str(value)


def format_json(value: Any) -> str:
    return format_value(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
