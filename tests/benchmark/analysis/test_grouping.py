import pytest
from analysis.grouping import group_runs
from analysis.labels import list_labels
from analysis.loading import load_runs
from study_helpers import RAA_TD3, RUNS, write_run


def load_labels(*ignored_settings):
    return list_labels(group_runs(load_runs([RUNS]), ignored_settings))


@pytest.mark.parametrize(
    ("difference", "expected_labels"),
    [
        ({"offset": -1}, ["TD3", "TD3 (offset=-1)"]),
        ({"exp_name": "other"}, ["TD3", "TD3 (exp_name=other)"]),
        ({"script": "mine"}, ["TD3", "mine"]),
        ({"source": "def"}, ["TD3 (source=abc)", "TD3 (source=def)"]),
        ({"threads": 2, "track": True, "force_cudagraphs": True, "env_kwargs": "{}"}, ["TD3"]),
    ],
)
def test_runs_are_averaged_only_if_script_and_settings_agree(difference, expected_labels):
    write_run("a", [0, 1, 2])
    write_run("b", [0, 1, 2], seed=2, **difference)
    assert sorted(load_labels()) == expected_labels
    assert len(load_labels(*difference.keys() - {"env_kwargs"})) == 1 + ("script" in difference)


def test_different_runs_of_one_seed_are_refused():
    write_run("a", [0, 1, 2])
    write_run("b", [0, 1, 3])
    with pytest.raises(SystemExit, match="the same seed"):
        load_labels()


def test_env_kwargs_define_the_task():
    for seed, env_kwargs in enumerate(["{}", '{"g": 1, "x": [1, 2]}', '{"x":[1,2],"g":1.0}', '{"g": 2}', '{"g": "2"}']):
        write_run(str(seed), [0, 1, 2], seed=seed, env_kwargs=env_kwargs)
    seed_counts = {task: len(variant.runs) for task, (variant,) in group_runs(load_runs([RUNS])).items()}
    assert seed_counts == {"Env-v0": 1, "Env-v0 (g=1, x=[1, 2])": 2, "Env-v0 (g=2)": 1, 'Env-v0 (g="2")': 1}


def test_label_shows_a_setting_in_which_a_variant_and_its_baseline_differ():
    write_run("a", [0, 1, 2], tau=0.02, gamma=0.9)
    write_run("b", [0, 1, 2], RAA_TD3, tau=0.005, gamma=0.9)
    assert load_labels() == ["TD3 (tau=0.02)", "RAA-TD3 (tau=0.005)"]


def test_control_without_raa_is_never_labelled_as_plain_raa():
    write_run("a", [0, 1, 2], RAA_TD3, m=1, beta=0)
    assert load_labels() == ["RAA-TD3 (beta=0, m=1)"]


def test_label_means_the_same_settings_on_every_task():
    for name, env_id, lam in [("a", "A-v0", 0.1), ("b", "A-v0", 1), ("c", "B-v0", 1)]:
        write_run(name, [0, 1, 2], RAA_TD3, env_id=env_id, lam=lam)
    assert load_labels() == ["RAA-TD3 (lam=0.1)", "RAA-TD3 (lam=1)"]
