import errno
from pathlib import Path

import pytest
from analysis.parsing import read_exported_run
from study_helpers import (
    EXPORTS,
    append_rows,
    extract_stored_sweep,
    read_files,
    run_plot,
    select_columns,
    update_flags,
    write_run,
)

FIRST_EXPORT = EXPORTS / "Env-v0/td3_continuous-1.csv"


def extend_run(run_directory, step, evaluation_return):
    update_flags(run_directory, total_timesteps=step)
    append_rows(run_directory, f"{step},eval/episodic_return,{evaluation_return}\n")


def test_export_overwrites_no_other_run_and_keeps_small_returns(capsys):
    first = write_run("a/seed1", [0.00123456, 0.002, 0.001])
    second = write_run("b/seed1", [0, 1, 2], tau=0.5)
    assert run_plot(capsys, first, export=EXPORTS)[0][0]["Final return"] == "0.00100"
    before = read_files(EXPORTS)
    run_plot(capsys, second, export=EXPORTS)
    assert before.items() < read_files(EXPORTS).items()
    assert read_exported_run(FIRST_EXPORT).returns.tolist() == [0.00123456, 0.002, 0.001]

    before = read_files(EXPORTS)
    run_plot(capsys, export=EXPORTS)
    with pytest.raises(SystemExit, match="holds another run"):
        run_plot(capsys, write_run("again", [5, 5, 5]), export=EXPORTS)
    assert read_files(EXPORTS) == before


def test_export_keeps_the_moving_average_of_episode_metrics(capsys):
    write_run("a", [0, 1, 2], extra_rows="".join(f"{n},charts/episodic_return,{n}\n" for n in range(1, 541)))
    run_plot(capsys, export=EXPORTS)
    assert read_exported_run(FIRST_EXPORT).metrics["charts/episodic_return"][540] == 490.5


def test_extended_run_replaces_its_own_export(capsys):
    run_directory = write_run("a", [0, 1, 2])
    run_plot(capsys, export=EXPORTS)
    extend_run(run_directory, 2400, 7)
    run_plot(capsys, export=EXPORTS)
    assert list(read_files(EXPORTS)) == [FIRST_EXPORT]
    assert read_exported_run(FIRST_EXPORT).returns.tolist() == [0, 1, 2, 7]


def test_export_on_a_full_disk_leaves_the_old_file_intact(capsys, monkeypatch):
    run_directory = write_run("a", [0, 1, 2])
    run_plot(capsys, export=EXPORTS)
    before = read_files(EXPORTS)
    extend_run(run_directory, 2400, 7)

    def write_partially(path, text, *args, **kwargs):
        path.write_bytes(text[:10].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", write_partially)
    with pytest.raises(SystemExit, match="No space left"):
        run_plot(capsys, export=EXPORTS)
    assert read_files(EXPORTS) == before


@pytest.mark.parametrize("format_name", ["format1", "format2"])
def test_export_into_an_earlier_releases_export_duplicates_no_run(format_name, capsys):
    runs, export = extract_stored_sweep(format_name)
    before = read_files(export)
    run_plot(capsys, runs, export=export)
    assert read_files(export) == before

    extend_run(next(runs.iterdir()), 300, 7)
    run_plot(capsys, runs, export=export)
    assert read_files(export).keys() == before.keys()
    assert select_columns(run_plot(capsys, export)[0], "Steps", "Final return") == [("300", "7.00")]


def test_export_keeps_the_device_and_the_env_kwargs(capsys):
    write_run("a", [0, 1, 2], steps_per_second=None, config={"device": "cuda"})
    write_run("b", [0, 1, 2], env_kwargs='{"g": 1}')
    rows, _ = run_plot(capsys, export=EXPORTS)
    assert select_columns(rows, "Task", "Variant") == [("Env-v0", "TD3"), ("Env-v0 (g=1)", "TD3")]
    assert run_plot(capsys, EXPORTS)[0] == rows
    assert read_exported_run(EXPORTS / "Env-v0/td3_continuous-1.csv").config["device"] == "cuda"
    assert (EXPORTS / "Env-v0,g=1/td3_continuous-1.csv").exists()
