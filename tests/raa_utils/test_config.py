"""Flags that a copy adds are stored, compared and restored like the script's own."""

import math

from helpers import assert_exits_with_error, read_metric, read_warnings, run_main, train
from script_copies import extend_agent, make_copy

import td3_continuous as td3


def test_run_resumes_after_a_copy_gains_a_flag_and_a_metric_that_can_be_nan(tmp_path, capfd):
    run_directory = train(make_copy(td3), tmp_path / "run", total_timesteps=137)
    mine = extend_agent(
        td3,
        definitions="@dataclass\nclass Args(Args):\n    offset: int = -1",
        update='self.metrics["debug/a,b"] = float("nan") if step == 200 else self.args.offset',
    )
    line = assert_exits_with_error(capfd, run_main, mine, "--run-dir", run_directory, "--offset", 2)
    assert "--offset -1, not 2" in line
    run_main(mine, "--run-dir", run_directory, "--total-timesteps", 300)
    (line,) = read_warnings(capfd)
    assert line.startswith("mine.py has changed")
    values = read_metric(run_directory, "debug/a,b")
    assert math.isnan(values[200]) and values[300] == -1


def test_flags_without_a_json_type_are_restored_with_their_types(capfd):
    flags = """
    @dataclass
    class Args(Args):
        sizes: tuple[int, ...] = (1,)
        directory: Path | None = None
        limit: float = float("nan")
    """
    mine = extend_agent(td3, definitions=flags, init="print(args.sizes, args.directory / 'b')")
    run_main(mine, "--run-dir", "run", "--total-timesteps", 1, "--sizes", 3, 4, "--directory", "a")
    run_main(mine, "--run-dir", "run", "--total-timesteps", 2)
    assert capfd.readouterr().out.count("(3, 4) a/b") == 2
