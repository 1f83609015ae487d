import numpy as np
import pandas as pd
import pytest
import sb3
import speed


def test_speed_reads_a_rate_from_stable_baselines3():
    result = speed.measure_case(speed.Case(f"{speed.SB3} td3", "Pendulum-v1", 200))
    assert np.isfinite(list(result.values())).all()
    assert min(result.values()) > 0


def test_stable_baselines3_evaluates_by_seed_and_overwrites_no_run(tmp_path, monkeypatch):
    evaluation_seeds = []
    make_vec_env = sb3.make_vec_env

    def make_fixed_seed_env(env_id, seed):  # so that only the training seed can change a return
        evaluation_seeds.append(seed)
        return make_vec_env(env_id, seed=0)

    monkeypatch.setattr(sb3, "make_vec_env", make_fixed_seed_env)

    def train_and_evaluate(name, seed):
        sb3.main("td3", "Pendulum-v1", 120, 100, tmp_path / name, seed, eval_frequency=120)
        metrics = pd.read_csv(tmp_path / name / "metrics.csv", index_col=["metric", "global_step"])
        return metrics.value["eval/episodic_return", 120]

    assert train_and_evaluate("a", 1) == train_and_evaluate("b", 1) != train_and_evaluate("c", 2)
    assert evaluation_seeds == [121, 121, 122]
    with pytest.raises(SystemExit, match="already holds a run"):
        train_and_evaluate("a", 2)
