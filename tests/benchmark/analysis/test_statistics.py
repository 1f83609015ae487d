import numpy as np
import plot
import pytest
from analysis.aggregation import aggregate_comparisons
from analysis.comparison import compare_with_baselines
from analysis.grouping import group_runs
from analysis.loading import load_runs
from analysis.statistics import estimate_difference
from scipy import stats
from study_helpers import RAA_TD3, RUNS, TD3, parse_markdown_table, select_columns, write_run

SCORES = [[12, 9, 14, 10, 11], [310, 150, 420, 380, 300], [5, 7, 7, 2, 9]]  # [tasks, seeds]
BASELINE_SCORES = [[10, 8, 11, 9, 12], [200, 260, 310, 180, 300], [6, 4, 7, 5, 3]]


def write_study(scores, baseline_scores):
    for script, task_scores in ((RAA_TD3, scores), (TD3, baseline_scores)):
        for task, final_returns in enumerate(task_scores):
            for seed, final_return in enumerate(final_returns):
                write_run(f"{script}_{task}_{seed}", [0, 3, final_return], script, env_id=f"Env-v{task}", seed=seed)


def aggregate_runs(paths):
    return aggregate_comparisons(compare_with_baselines(group_runs(load_runs(paths))), "return")


def read_aggregate_table(capsys, paths):
    plot.main(paths)
    _, table, caption = capsys.readouterr().out.split("\n\n")
    return parse_markdown_table(table), caption


def test_difference_has_welchs_interval():
    rng = np.random.default_rng(0)
    scores = rng.normal(1, 3, 4)
    baseline_scores = rng.normal(0, 1, 9)
    expected = stats.ttest_ind(scores, baseline_scores, equal_var=False).confidence_interval()
    assert estimate_difference(scores, baseline_scores)[1:] == pytest.approx(expected)


def test_aggregates_match_rliable():
    """The expected values are rliable 1.2.0's, on the scores divided by the baseline's mean on each task."""
    write_study(SCORES, BASELINE_SCORES)
    aggregate = aggregate_runs([RUNS])
    estimates = np.array([aggregate.iqm, aggregate.baseline_iqm, aggregate.improvement_probability])
    assert estimates[:, 0] == pytest.approx([1.2155555556, 1.0044444444, 0.6866666667])
    expected_intervals = np.array([[1.0089, 1.3822], [0.8689, 1.1378], [0.48, 0.8733]])
    assert estimates[:, 1:] == pytest.approx(expected_intervals, abs=0.015)  # both are Monte Carlo estimates


def test_bootstrap_resamples_within_tasks_whose_seed_counts_may_differ():
    write_study([[2, 2, 2], [30, 30]], [[1, 1], [10, 10, 10, 10]])
    aggregate = aggregate_runs([RUNS])
    assert aggregate.iqm == pytest.approx([7 / 3] * 3)
    assert aggregate.iqm_difference == pytest.approx([4 / 3] * 3)


def test_aggregate_table_does_not_depend_on_the_order_of_the_paths(capsys):
    write_study(SCORES, BASELINE_SCORES)
    rows, caption = read_aggregate_table(capsys, [RUNS])
    assert select_columns(rows, "Variant", "Baseline", "Tasks", "Score") == [
        ("RAA-TD3", "TD3", "3", "Final return"),
        ("RAA-TD3", "TD3", "3", "AUC"),
    ]
    assert rows[0]["IQM"].startswith("1.22 [") and rows[0]["IQM"] != rows[1]["IQM"]
    assert read_aggregate_table(capsys, sorted(RUNS.iterdir(), reverse=True)) == (rows, caption)


def test_iqm_is_undefined_if_a_baseline_mean_is_not_positive(capsys):
    write_study([[2], [-5]], [[1], [-10]])
    rows, caption = read_aggregate_table(capsys, [RUNS])
    assert select_columns(rows, "IQM", "P(improvement)")[0] == ("undefined", "1.00")
    assert "not positive: Env-v1." in caption
