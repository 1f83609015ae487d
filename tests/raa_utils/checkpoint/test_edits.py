"""A resume follows the edited code: it restores what training changed, and nothing else."""

import numpy as np
import pytest
from helpers import assert_exits_with_error, read_files, read_metric, read_warnings, resume_agent, train
from script_copies import extend_agent, make_copy, make_released_copy

import td3_continuous as td3


def train_copy(tmp_path, **edit):
    return train(extend_agent(td3, **edit), tmp_path / "run", total_timesteps=105)


def resume_copy(run_directory, **edit):
    return resume_agent(extend_agent(td3, **edit), run_directory, total_timesteps=106)


@pytest.mark.parametrize(
    ("init", "expression"),
    [
        ("self.bonus = {}", "self.bonus"),
        ("self.bonus = torch.tensor({}, dtype=torch.float64)", "self.bonus"),
        ("self.bonus = np.array([1, {}])", "self.bonus[1]"),
        ("self.bonus = (1, [{}])", "self.bonus[1][0]"),
        ("self.bonus = dict(count=0, scale={})", "self.bonus['scale']"),
        ("self.policy.insert(1, nn.LeakyReLU({}))", "self.policy[1].negative_slope"),
        ("self.critic.register_buffer('scale', torch.tensor({}, dtype=torch.float64))", "self.critic.scale"),
        ("self.critic_optimizer.param_groups[0]['lr'] = {} / 100", "100 * self.critic_optimizer.param_groups[0]['lr']"),
        (
            "self.critic_optimizer.param_groups[0]['betas'] = ({}, 0.9)",
            "self.critic_optimizer.param_groups[0]['betas'][0]",
        ),
        ("self.decay = torch.optim.lr_scheduler.StepLR(self.actor_optimizer, 999, {})", "self.decay.gamma"),
    ],
)
def test_edited_constant_is_used_and_named(init, expression, tmp_path, capfd):
    update = f"""
    self.metrics["value"] = {expression}
    if isinstance(getattr(self, "bonus", None), dict): self.bonus["count"] += 1
    if hasattr(self, "decay") and step > 102: self.decay.step()
    """
    run_directory = train_copy(tmp_path, init=init.format(0.5), update=update)
    train(extend_agent(td3, init=init.format(0.05), update=update), run_directory)
    assert read_metric(run_directory, "value") == {200: pytest.approx(0.05)}
    assert sum(line.startswith("Using the new initial value of agent.") for line in read_warnings(capfd)) == 1


def test_edited_option_is_used_where_two_optimizers_shared_its_default(tmp_path):
    agent = resume_copy(train_copy(tmp_path), init="self.critic_optimizer.param_groups[0]['betas'] = (0.5, 0.9)")
    assert agent.critic_optimizer.param_groups[0]["betas"] == (0.5, 0.9)
    assert agent.actor_optimizer.param_groups[0]["betas"] == (0.9, 0.999)


def test_value_that_training_changed_is_restored_over_an_edited_initial_value(tmp_path):
    update = "self.bonus += 1; self.actor_optimizer.param_groups[0]['lr'] = 1 / step"
    run_directory = train_copy(tmp_path, init="self.bonus = 0.5", update=update)
    agent = resume_copy(run_directory, init="self.bonus = 0.05; self.actor_optimizer.param_groups[0]['lr'] = 9")
    assert agent.bonus == 5.5 and agent.actor_optimizer.param_groups[0]["lr"] == 1 / 105


def test_value_that_returns_to_its_initial_value_is_still_state(tmp_path):
    edit = dict(init="self.parity = 0", update="self.parity = 1 - self.parity")
    run_directory = train_copy(tmp_path, **edit)
    train(extend_agent(td3, **edit), run_directory, total_timesteps=106)
    assert resume_copy(run_directory, init="self.parity = 7").parity == 0


def test_untrained_weights_are_restored_when_an_edit_changes_their_random_initialization(tmp_path):
    init = "self.encoder = nn.Linear(2, 2).requires_grad_(False)"
    run_directory = train_copy(tmp_path, init=init)
    expected = resume_copy(run_directory, init=init).encoder.weight
    assert resume_copy(run_directory, init=f"torch.rand(9); {init}").encoder.weight.equal(expected)


def test_unseeded_array_is_restored_and_named_while_the_script_is_unchanged(tmp_path, capfd):
    init = "self.projection = np.random.default_rng().random(3)"
    run_directory = train_copy(tmp_path, init=init)
    first = resume_copy(run_directory, init=init).projection
    assert "Restored agent.projection" in read_warnings(capfd)[0]
    assert np.array_equal(resume_copy(run_directory, init=init).projection, first)


def test_edit_still_applies_after_a_start_that_saved_no_checkpoint(tmp_path):
    run_directory = train_copy(tmp_path, init="self.scale = np.ones(1)")
    assert [resume_copy(run_directory, init="self.scale = np.full(1, 2.0)").scale[0] for _ in range(2)] == [2, 2]


def test_constants_can_be_added_and_removed(tmp_path):
    edit = dict(init="self.old = 1; self.options = dict(count=0, old=1)", update="self.options['count'] += 1")
    agent = resume_copy(train_copy(tmp_path, **edit), init="self.new = 2; self.options = dict(count=0, new=2)")
    assert agent.new == 2 and not hasattr(agent, "old") and agent.options == {"count": 5, "new": 2}


def test_widened_dtype_is_used_for_the_stored_values(tmp_path):
    run_directory = train_copy(tmp_path, init="self.rewards = np.zeros(3, int)", update="self.rewards[0] += 1")
    rewards = resume_copy(run_directory, init="self.rewards = np.zeros(3)").rewards
    assert rewards.dtype == np.float64 and rewards.tolist() == [5, 0, 0]


@pytest.mark.parametrize(
    ("edit", "old_name", "path"),
    [
        ({}, "transition_count", "agent.buffer.transition_count"),
        ({}, "target_policy", "agent.target_policy"),
        (dict(init="self.policy.calls = 0", update="self.policy.calls += 1"), "calls", "agent.policy.calls"),
        (dict(update="self.calls = getattr(self, 'calls', 0) + 1"), "calls", "agent.calls"),
    ],
)
def test_renamed_attribute_is_refused_by_name(edit, old_name, path, tmp_path, capfd):
    files = read_files(train_copy(tmp_path, **edit))
    renamed = extend_agent(td3, **edit, renames={old_name: "renamed"})
    assert f"stores {path}, which" in assert_exits_with_error(capfd, train, renamed, "run")
    assert read_files(tmp_path / "run") == files


def test_renamed_attribute_is_refused_in_a_copy_of_an_earlier_release(tmp_path, capfd):
    mine = make_released_copy(td3)
    train(mine, "run", total_timesteps=5)
    renamed = make_copy(mine, renames={"added": "count"})
    assert "agent.buffer.added" in assert_exits_with_error(capfd, train, renamed, "run")


def test_attribute_created_by_training_is_restored_after_an_unrelated_edit(tmp_path):
    update = "self.calls = getattr(self, 'calls', 0) + 1"
    assert resume_copy(train_copy(tmp_path, update=update), init="self.other = 1", update=update).calls == 5


def test_edited_network_is_refused_as_the_cause(tmp_path, capfd):
    files = read_files(train(make_copy(td3), tmp_path / "run", total_timesteps=5))
    line = assert_exits_with_error(capfd, train, make_copy(td3, renames={"400": "64"}), "run")
    assert "agent.policy is not the network that was saved" in line and "damaged" not in line
    assert read_files(tmp_path / "run") == files
