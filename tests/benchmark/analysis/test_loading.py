import csv
import io
import shutil

import pytest
from analysis.loading import load_runs
from study_helpers import (
    EXPORTS,
    RUNS,
    STORED_DIRECTORY,
    append_rows,
    extract_stored_sweep,
    run_plot,
    select_columns,
    update_flags,
    write_run,
)


def quote_cells(text):
    file = io.StringIO()
    csv.writer(file, quoting=csv.QUOTE_ALL).writerows(csv.reader(text.splitlines()))
    return file.getvalue()


@pytest.fixture(params=["metrics", "export"])
def run_file(request, capsys):
    """One run's file, beside a second, valid run."""
    write_run("a", [0, 1, 12345])
    write_run("b", [0, 1, 2], seed=2)
    run_plot(capsys, export=EXPORTS)
    return RUNS / "a/metrics.csv" if request.param == "metrics" else EXPORTS / "Env-v0/td3_continuous-1.csv"


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda text: "\ufeff" + text, id="BOM"),
        pytest.param(lambda text: text.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(quote_cells, id="quotes"),
        pytest.param(lambda text: text.replace("\n", "\n\n,,\n"), id="empty rows"),
    ],
)
def test_resaved_file_gives_the_same_table(run_file, transform, capsys):
    expected = run_plot(capsys, run_file.parents[1])
    run_file.write_text(transform(run_file.read_text()), "utf-8", newline="")
    assert run_plot(capsys, run_file.parents[1]) == expected


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda text: text.replace("12345", "nan"), "NaN"),
        (lambda text: text.replace("12345", ""), "NaN"),
        (lambda text: text.partition("12345")[0] + "123", "may be truncated"),
        (lambda text: text.replace("12345", '"12,345"'), "12,345"),
        (lambda text: text.replace("global_step,", "global_step;"), "commas"),
    ],
)
def test_corrupt_file_is_named_and_excluded(run_file, corrupt, cause, capsys):
    run_file.write_text(corrupt(run_file.read_text()))
    rows, stderr = run_plot(capsys, run_file.parents[1])
    assert select_columns(rows, "Seeds", "Final return") == [("1", "2.00")]
    assert cause in stderr and str(run_file.parent) in stderr


def test_run_stopped_after_its_last_scheduled_evaluation_is_unfinished(capsys):
    run_directory = write_run("a", [], total_timesteps=19_000, eval_frequency=10_000)
    append_rows(run_directory, "10000,eval/episodic_return,5\n10700,charts/SPS,9\n10784,charts/episodic_return,1\n")
    rows, stderr = run_plot(capsys)
    assert not rows and "Unfinished (at step 10,784 of 19,000)" in stderr

    append_rows(run_directory, "19000,charts/SPS,9\n")
    rows, stderr = run_plot(capsys)
    assert select_columns(rows, "Final return", "AUC") == [("", "5.00")]
    assert "--steps 10000" in stderr


def test_run_extended_without_evaluations_is_unfinished(capsys):
    run_directory = write_run("a", [0, 1, 2])
    update_flags(run_directory, total_timesteps=5000, eval_frequency=0)
    append_rows(run_directory, "5000,charts/SPS,10\n")
    rows, stderr = run_plot(capsys)
    assert not rows and "Unfinished (its evaluations end at step 1,800 of 5,000)" in stderr


@pytest.mark.parametrize("backup_name", ["a_backup", "z_backup"])
def test_finished_run_is_used_instead_of_its_unfinished_backup(backup_name):
    run_directory = write_run("run", [0, 1])
    shutil.copytree(run_directory, RUNS / backup_name)
    append_rows(run_directory, "1800,eval/episodic_return,2\n")
    assert [run.path for run in load_runs([RUNS])] == [run_directory]


def test_run_without_speeds_has_no_minutes(capsys):
    write_run("a", [1, 2, 3], steps_per_second=None)
    assert select_columns(run_plot(capsys)[0], "Final return", "Minutes") == [("3.00", "")]


def test_export_of_format_1_gives_its_stored_values(capsys):
    rows, _ = run_plot(capsys, STORED_DIRECTORY / "format1.csv")
    assert select_columns(rows, "Variant", "Final return", "AUC", "Minutes") == [("RAA-TD3", "1,080", "689", "58.70")]


@pytest.mark.parametrize("format_name", ["format1", "format2"])
def test_stored_sweep_and_its_export_are_one_run(format_name, capsys):
    runs, export = extract_stored_sweep(format_name)
    for paths in ([runs], [export], [export, runs]):
        rows, _ = run_plot(capsys, *paths)
        assert select_columns(rows, "Seeds", "Final return", "AUC") == [("1", "-1,412", "-1,456")]
