import tarfile
from pathlib import Path

import pytest
from study_helpers import RAA_TD3, STORED_DIRECTORY, TD3, run_plot, select_columns, write_run


def test_published_runs_of_different_lengths_are_compared_at_equal_steps(capsys):
    with tarfile.open(STORED_DIRECTORY / "halfcheetah.tar.xz") as archive:  # as exported at 7adfba9
        archive.extractall("results")
    rows, _ = run_plot(capsys, Path("results"))
    assert select_columns(rows, "Seeds", "Steps", "Baseline", "Return difference", "AUC difference") == [
        ("3", "1,000,000", "", "", ""),
        ("3", "200,000", "TD3, both at step 200,000", "-370 ± 1,678", "-12 ± 1,704"),
        ("1", "1,000,000", "TD3", "-2,676", "-1,627"),
    ]


def test_runs_of_a_copy_are_not_pooled_across_lengths(capsys):
    write_run("a", [0, 1, 2], "mine")
    write_run("b", [5, 5], "mine", total_timesteps=1200, seed=2)
    assert select_columns(run_plot(capsys)[0], "Seeds", "Final return") == [("1", "5.00"), ("1", "2.00")]


def test_auc_difference_uses_only_the_evaluation_steps_that_both_have(capsys):
    write_run("a", [100, 1, 100, 3], total_timesteps=2400)
    rows = "1200,eval/episodic_return,2\n2400,eval/episodic_return,6\n"
    write_run("b", [], RAA_TD3, extra_rows=rows, total_timesteps=2400, eval_frequency=1200)
    assert select_columns(run_plot(capsys)[0], "Return difference", "AUC difference")[1] == ("+3.00", "+2.00")


def test_each_variant_is_compared_within_its_family(capsys):
    write_run("a", [0, 1, 2], "ddpg")
    write_run("b", [0, 1, 2], "raa_sac", m=1, beta=0)
    write_run("c", [0, 1, 2], "raa_sac")
    write_run("d", [0, 1, 2], TD3)
    write_run("e", [0, 1, 2], RAA_TD3)
    write_run("f", [0, 1, 2], "raa_ppo")
    assert dict(select_columns(run_plot(capsys)[0], "Variant", "Baseline")) == {
        "ddpg": "",
        "raa_ppo": "",
        "raa_sac (beta=0, m=1)": "",
        "raa_sac (beta=0.1, m=5)": "raa_sac (beta=0, m=1)",
        "TD3": "",
        "RAA-TD3": "TD3",
    }


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (None, ["", "TD3 (tau=1)", "TD3 (tau=5)"]),
        ("TD3 (tau=1)", ["", "TD3 (tau=1)", "TD3 (tau=1)"]),
        ("td3_continuous tau=5", ["TD3 (tau=5)", "", "TD3 (tau=5)"]),
        ("RAA-TD3", ["RAA-TD3", "RAA-TD3", ""]),
    ],
)
def test_baseline_is_the_nearest_without_raa_unless_one_is_chosen(query, expected, capsys):
    for name, script, tau in [("a", TD3, 1), ("b", TD3, 5), ("c", RAA_TD3, 5)]:
        write_run(name, [0, 1, 2], script, tau=tau)
    assert [row["Baseline"] for row in run_plot(capsys, baseline=query)[0]] == expected
