"""State that a copy adds to its agent resumes with no saving code, or is named."""

import pytest
from helpers import TD3, assert_same_run, parametrize_scripts, read_metric, read_warnings, train, train_in_stages
from script_copies import extend_agent

import td3_continuous as td3

SHORT_RUN = {"learning_starts": 170, "total_timesteps": 200}
LEARNED_TEMPERATURE = dict(
    definitions="import collections",
    init="""
    self.log_temperature = torch.zeros((), requires_grad=True)
    self.temperature_optimizer = torch.optim.Adam([self.log_temperature], 0.01)
    self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.temperature_optimizer, lambda n: np.exp(-n / 50))
    self.recent = collections.deque(maxlen=5)
    """,
    update="""
    self.recent.append(np.random.rand(2))
    self.temperature_optimizer.zero_grad()
    (self.log_temperature.exp() + np.mean(self.recent)).square().backward()
    self.temperature_optimizer.step()
    self.scheduler.step()
    self.args.exploration_noise *= 0.99 * self.log_temperature.exp().item()
    """,
)


@parametrize_scripts(TD3)
def test_learned_temperature_resumes_bit_for_bit(script, tmp_path, capfd):
    mine = extend_agent(script, **LEARNED_TEMPERATURE)
    resumed = train_in_stages(mine, tmp_path / "resumed", [173, 187, 200], **SHORT_RUN)
    assert_same_run(resumed, train(mine, tmp_path / "uninterrupted", **SHORT_RUN))
    assert not read_warnings(capfd)


@pytest.mark.parametrize(
    ("counter", "init"),
    [
        ("self.policy.count", "self.policy.count = 0"),
        ("self.policy[0]._count", "self.policy[0]._count = 0"),
        ("self.critic._count", "self.critic._count = 0"),
        ("self.policy.count", "self.policy.register_buffer('count', torch.zeros(()), persistent=False)"),
        ("self.critic.count", "self.critic.register_buffer('count', torch.zeros(()))"),
        ("self.actor_optimizer.count", "self.actor_optimizer.count = 0"),
        ("self.actor_optimizer._count", "self.actor_optimizer._count = 0"),
        ("self.items.count", "self.items = type('Items', (list,), {})(); self.items.count = 0"),
        ("self.items.count", "self.items = type('Items', (dict,), {})(); self.items.count = 0"),
        ("self.items[1]['count']", "self.items = (0, {'count': 0})"),
    ],
)
def test_counter_resumes_from_any_location_on_the_agent(counter, init, tmp_path, capfd):
    mine = extend_agent(td3, init=init, update=f"{counter} += 1; self.metrics['count'] = {counter}")
    run_directory = train_in_stages(mine, tmp_path / "run", [180, 200], **SHORT_RUN)
    assert read_metric(run_directory, "count") == {200: 30} and not read_warnings(capfd)


@pytest.mark.parametrize(
    "edit",
    [
        dict(update="if step == 175: self.critic[0][0].requires_grad_(False)"),
        dict(init="self.policy.insert(2, nn.Dropout(0.0))", update="if step == 175: self.policy[2].p = 0.5"),
        dict(init="self.memory = nn.LSTM(2, 2); self.encoder = nn.TransformerEncoderLayer(2, 1, 2)"),
    ],
    ids=["frozen layer", "dropout rate", "layers with private state"],
)
def test_network_settings_resume_bit_for_bit(edit, tmp_path, capfd):
    mine = extend_agent(td3, **edit)
    resumed = train_in_stages(mine, tmp_path / "resumed", [180, 200], **SHORT_RUN)
    assert_same_run(resumed, train(mine, tmp_path / "uninterrupted", **SHORT_RUN))
    assert not read_warnings(capfd)


def test_unsupported_attribute_is_named_once_at_each_start(tmp_path, capfd):
    mine = extend_agent(td3, init="self.counter = iter(range(999)); self.policy.output = sys.__stdout__")
    for total_timesteps in (5, 10):
        train(mine, tmp_path / "run", total_timesteps=total_timesteps)
        assert sorted(line.split()[0] for line in read_warnings(capfd)) == ["agent.counter", "agent.policy.output"]


def test_modified_global_or_class_attribute_is_named(capfd):
    definitions = "CALLS = 0\nclass Schedule:\n    beta = 1\n    constant = 1"
    mine = extend_agent(td3, definitions=definitions, update="global CALLS; CALLS += 1; Schedule.beta /= 2")
    train(mine, "run", total_timesteps=102)
    expected = [f"{name} is not checkpointed and is reinitialized on resume" for name in ("CALLS", "Schedule.beta")]
    assert read_warnings(capfd) == expected
