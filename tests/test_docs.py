"""The code in the docs runs as printed, their links resolve, and their tables are those of the committed results."""

import re
from pathlib import Path

import numpy as np
import overview
import pytest
from helpers import ROOT, TD3, assert_same_run, parametrize_scripts, read_metric, resume_agent, train, train_in_stages
from script_copies import import_source

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]


def read_snippets(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def select_diff_lines(diff, prefixes):
    return "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] in prefixes)


def apply_diffs(script, diffs):
    source = Path(script.__file__).read_text()
    for diff in diffs:
        assert source.count(select_diff_lines(diff, " -")) == 1
        source = source.replace(select_diff_lines(diff, " -"), select_diff_lines(diff, " +"))
    return import_source(source, "mine")


def test_usage_snippets_train_and_load_the_critics():
    exec("\n".join(read_snippets("docs/usage.md", "python")), namespace := {})
    assert list(read_metric(namespace["run_dir"], "losses/qf_loss")) == [1100]
    assert (namespace["q"].shape, namespace["history_q"].shape) == ((2, 1), (5, 2, 1))


def test_own_agent_snippet_has_the_stated_shapes():
    exec(*read_snippets("docs/method.md", "python"), namespace := {})
    assert [namespace[name].shape for name in ("q", "tq", "alpha", "y")] == [(1, 128), (1, 128), (1,), (128,)]
    assert namespace["loss"].requires_grad and namespace["restart"].depth == 2


@parametrize_scripts(TD3)
def test_n_step_recipe_stores_discounted_returns_and_resumes(script, tmp_path):
    mine = apply_diffs(script, read_snippets("docs/editing.md", "diff")[:2])
    flags = {"env_id": "Counter-v0", "gamma": 0.5, "learning_starts": 5}
    resumed = train_in_stages(mine, tmp_path / "resumed", [4, 10], **flags)
    assert_same_run(resumed, train(mine, tmp_path / "uninterrupted", total_timesteps=10, **flags))
    obs, _, next_obs, reward, terminated = resume_agent(mine, resumed).buffer.rows[:7].T
    assert (obs.tolist(), next_obs.tolist()) == ([0, 1, 2, 3, 4, 5, 6], [3, 4, 5, 6, 7, 7, 7])
    assert reward.tolist() == [1.75] * 5 + [1.5, 1]
    assert np.array_equal(0.5 * (1 - terminated), 0.5 ** (next_obs - obs))


@parametrize_scripts(TD3)
def test_update_ratio_recipe_keeps_the_actor_schedule(script, tmp_path):
    mine = apply_diffs(script, read_snippets("docs/editing.md", "diff")[2:])
    agent = resume_agent(mine, train(mine, tmp_path / "run", total_timesteps=105))
    optimizers = (agent.critic_optimizer, agent.actor_optimizer)
    assert [optimizer.state_dict()["state"][0]["step"] for optimizer in optimizers] == [20, 10]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], anchor


def test_results_pages_show_the_committed_results(tmp_path, capsys):
    overview.main(tmp_path)
    stdout, stderr = capsys.readouterr()
    printed_rows = {line for line in stdout.splitlines() if line.startswith("|")}
    documented_lines = {line for page in PAGES for line in page.read_text().splitlines()}
    assert len(printed_rows) > 20 and not stderr
    assert printed_rows <= documented_lines
    assert all((ROOT / "docs" / figure.name).exists() for figure in tmp_path.glob("*.png"))
