import subprocess
import sys
from pathlib import Path

import overview
import pandas as pd
import plot
import pytest
from study_helpers import EXPORTS, RAA_TD3, REPOSITORY_ROOT, RUNS, read_files, run_plot, select_columns, write_run


def test_table_matches_hand_computed_values_from_run_directories_and_from_their_export(capsys):
    for seed, returns in enumerate([[0, 1, 2], [1, 2, 3], [2, 3, 4], [99]], start=1):
        write_run(f"td3_{seed}", returns, seed=seed)
    for seed, returns in enumerate([[1, 3, 5], [2, 4, 6], [3, 5, 7]], start=1):
        write_run(f"raa_{seed}", returns, RAA_TD3, steps_per_second=5, seed=seed)
    write_run("m2", [1, 1, 1], RAA_TD3, m=2)
    rows, stderr = run_plot(capsys, export=EXPORTS)
    # The t quantile is 4.303 with 2 degrees of freedom, and 2.776 with 4.
    assert select_columns(rows, "Variant", "Seeds", "Steps", "Final return", "AUC", "Minutes") == [
        ("TD3", "3", "1,800", "3.00 ± 2.48", "2.00 ± 2.48", "3.00"),
        ("RAA-TD3 (m=2)", "1", "1,800", "1.00", "1.00", "3.00"),
        ("RAA-TD3 (m=5)", "3", "1,800", "6.00 ± 2.48", "4.00 ± 2.48", "6.00"),
    ]
    assert select_columns(rows, "Baseline", "Return difference", "AUC difference", "Reaches the baseline's return") == [
        ("", "", "", ""),
        ("TD3", "-2.00", "-1.00", "never"),
        ("TD3", "+3.00 ± 2.27", "+2.00 ± 2.27", "1,200 steps, 4.0 min"),
    ]
    assert "Unfinished (at step 600 of 1,800), so not in the table: runs/td3_4" in stderr
    assert run_plot(capsys, EXPORTS) == (rows, "")
    assert run_plot(capsys, RUNS, EXPORTS)[0] == rows
    assert EXPORTS / "Env-v0/raa_td3_continuous,m=2-1.csv" in read_files(EXPORTS)
    assert len(read_files(EXPORTS)) == 7


def test_scores_file_has_one_row_per_run(capsys):
    write_run("a", [0, 1, 5])
    write_run("b", [7], seed=2)
    write_run("c", [1, 2, 3], RAA_TD3, env_kwargs='{"g": 1}')
    run_plot(capsys, scores=Path("scores.csv"))
    scores = pd.read_csv("scores.csv").astype(object).fillna("")
    assert scores[["task", "variant", "seed", "finished", "final_return", "auc", "m"]].to_numpy().tolist() == [
        ["Env-v0", "TD3", 1, True, 5, 2, ""],
        ["Env-v0", "TD3", 2, False, "", "", ""],
        ["Env-v0 (g=1)", "RAA-TD3", 1, True, 3, 2, 5],
    ]


def test_steps_option_reports_every_run_that_has_reached_the_step(capsys):
    write_run("finished", [0, 1, 9])
    write_run("unfinished", [2, 3], seed=2)
    write_run("too_short", [50], seed=3)
    write_run("same_seed_longer", [0, 1, 9, 9], total_timesteps=2400)
    rows, _ = run_plot(capsys, steps=1200)
    assert select_columns(rows, "Seeds", "Steps", "Final return") == [("2", "1,200", "2.0 ± 12.7")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": ("debug/y",)}, "have only charts/SPS"),
        ({"metric": ()}, "have only charts/SPS"),
        ({"baseline": "period=2"}, "matches no variant"),
        ({"steps": 0}, "--steps"),
        ({"steps": 600, "export": EXPORTS}, "whole runs"),
        ({"width": 0}, "--width"),
        ({"labels": ("TD3",)}, "pairs"),
        ({"labels": ("SAC", "x")}, "the labels are: TD3; RAA-TD3"),
        ({"labels": ("TD3", "RAA-TD3")}, "the same label"),
        ({"ignore": ("env_id",)}, "never averaged"),
        ({"scores": RUNS / "a/metrics.csv"}, "would overwrite"),
        ({"out": Path("curves.xyz")}, "Cannot write"),
    ],
)
def test_invalid_option_exits_with_one_line(options, message):
    write_run("a", [0, 1, 2])
    write_run("b", [0, 1, 2], RAA_TD3)
    with pytest.raises(SystemExit, match=message) as error:
        plot.main([RUNS], **options)
    assert "\n" not in str(error.value)


def test_plot_does_not_import_torch():
    code = "import sys, plot; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY_ROOT / "benchmark").returncode == 0


def test_overview_reads_every_committed_result_and_uses_confidence_intervals_for_published_ones(tmp_path, capsys):
    overview.main(tmp_path)
    stdout, stderr = capsys.readouterr()
    assert "Skipped" not in stderr and "Unfinished" not in stderr
    assert "9,567 ± 596" in stdout  # a standard deviation of 833 over 10 seeds, and a t quantile of 2.262
    assert len(list(tmp_path.glob("*.png"))) >= 3
