import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import is_identical
from sb3_raa_td3 import RAATD3, main
from stable_baselines3 import TD3

BATCH_SIZE = 16


def train_model(model_class, env_id="Pendulum-v1", **kwargs):
    """A small model after 30 updates. The large tau makes its target networks differ."""
    options = dict(learning_starts=100, buffer_size=200, batch_size=BATCH_SIZE, tau=0.3, seed=1, device="cpu")
    return model_class("MlpPolicy", env_id, policy_kwargs={"net_arch": [16]}, **options | kwargs).learn(130)


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "InvertedPendulum-v5"])  # only the second terminates
def test_m_1_and_beta_0_give_the_targets_and_weights_of_sb3(env_id, n_steps, monkeypatch):
    targets = []
    compute_loss = F.mse_loss

    def record_target(q, y):
        if q.requires_grad:
            targets.append(y)
        return compute_loss(q, y)

    monkeypatch.setattr(F, "mse_loss", record_target)
    expected_model = train_model(TD3, env_id, n_steps=n_steps)
    expected_targets = targets.copy()
    targets.clear()
    model = train_model(RAATD3, env_id, n_steps=n_steps, m=1, beta=0, raa_batch_size=BATCH_SIZE)
    assert len(targets) == 2 * 30
    assert is_identical(targets, expected_targets)
    assert is_identical(model.policy.state_dict(), expected_model.policy.state_dict())


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_target_is_the_anderson_combination_of_the_newest_networks(depth):
    model = train_model(RAATD3, m=3, lam=0.01, beta=0.2, target_policy_noise=0)
    model.restart.depth = depth
    sample = model.replay_buffer.sample(50)
    with torch.no_grad():
        next_action = model.actor_target(sample.next_observations)
        targets = list(model.history)[3 - depth :]
        q = torch.hstack([torch.minimum(*target(sample.observations, sample.actions)) for target in targets])
        next_q = torch.hstack([torch.minimum(*target(sample.next_observations, next_action)) for target in targets])
    tq = sample.rewards + model.gamma * next_q
    delta = (tq - q).double().numpy()
    gram = delta.T @ delta
    alpha = np.linalg.solve(gram / gram.mean() + 0.01 * np.eye(depth), np.ones(depth))
    expected_y = (0.2 * q + 0.8 * tq).numpy() @ (alpha / alpha.sum())

    y, residual = model.compute_targets(sample)
    assert y[:, 0].numpy() == pytest.approx(expected_y, abs=1e-4)
    assert residual == pytest.approx(np.mean(delta[:, -1] ** 2), rel=1e-5)


def test_older_target_networks_change_the_trained_critic():
    critics = [train_model(RAATD3, m=m).critic for m in (1, 3)]
    assert not is_identical(critics[0].state_dict(), critics[1].state_dict())


def test_history_shifts_at_each_target_update():
    model = train_model(RAATD3, m=3)
    previous = [copy.deepcopy(target.state_dict()) for target in model.history]
    assert not is_identical(previous[0], previous[1])
    model.train(gradient_steps=model.policy_delay, batch_size=BATCH_SIZE)
    current = [target.state_dict() for target in model.history]
    assert is_identical(current[:2], previous[1:])
    for name, online in model.critic.state_dict().items():
        torch.testing.assert_close(current[2][name], 0.7 * previous[2][name] + 0.3 * online)


def test_loaded_model_continues_as_the_saved_one_does():
    model = train_model(RAATD3, m=3, lam=0.01, beta=0.2, raa_batch_size=32, restart_period=7)
    model.save("model.zip")
    model.save_replay_buffer("buffer.pkl")
    loaded_model = RAATD3.load("model.zip", model.env, device="cpu")
    loaded_model.load_replay_buffer("buffer.pkl")
    loaded_model.set_logger(model.logger)
    for instance in (model, loaded_model):
        instance.set_random_seed(2)
        instance.train(gradient_steps=10, batch_size=BATCH_SIZE)
    assert is_identical(loaded_model.get_parameters(), model.get_parameters())
    assert vars(loaded_model.restart) == vars(model.restart)
    assert loaded_model.restart.update_count == 40


def test_raa_batch_size_below_batch_size_is_refused():
    with pytest.raises(ValueError, match="raa_batch_size >= batch_size"):
        train_model(RAATD3, raa_batch_size=BATCH_SIZE - 1)


def test_main_trains_and_prints_the_evaluation_return(capsys):
    main("toy_envs:Counter-v0", total_timesteps=105)
    assert "Evaluation return 7 " in capsys.readouterr().out


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Unknown-v0"])
def test_main_names_an_unsupported_environment(env_id):
    with pytest.raises(SystemExit, match=f"--env-id {env_id}"):
        main(env_id)
