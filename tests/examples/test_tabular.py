import itertools

import imageio.v3 as imageio
import numpy as np
import pytest
import tabular


def test_optimal_values_are_the_maximum_over_all_policies():
    mdp = tabular.make_random_mdp(1, state_count=5, action_count=3)
    values = [mdp.evaluate_policy(np.array(policy)) for policy in itertools.product(range(3), repeat=5)]
    assert mdp.optimal_values == pytest.approx(np.max(values, axis=0))


@pytest.mark.parametrize("solver", tabular.SOLVERS)
@pytest.mark.parametrize("m", [1, 5])
def test_solver_converges_to_the_bellman_fixed_point(solver, m):
    for mdp in (tabular.make_random_mdp(1), tabular.make_frozen_lake()):
        assert mdp.backup(mdp.optimal_values).max(axis=1) == pytest.approx(mdp.optimal_values, abs=1e-11)
        assert tabular.compute_errors(mdp, tabular.SOLVERS[solver](mdp, m, 1e-3))[-1] < 1e-8


def test_anderson_value_iteration_needs_10x_fewer_iterations():
    def count_median_iterations(m):
        mdps = [tabular.make_random_mdp(seed) for seed in range(1, 11)]
        return np.median([len(tabular.compute_errors(mdp, tabular.value_iteration(mdp, m, 1e-3))) for mdp in mdps])

    assert count_median_iterations(m=1) >= 10 * count_median_iterations(m=5)


def test_main_prints_both_tables_and_writes_the_figure(tmp_path, capsys):
    tabular.main(mdps=1)
    assert capsys.readouterr().out.count("value iteration") == 2
    assert imageio.imread(tmp_path / "tabular.png").std() > 0


@pytest.mark.parametrize(("name", "value"), [("m", 0), ("mdps", 0), ("lam", -1), ("lam", np.nan)])
def test_invalid_flag_is_named_and_nothing_is_written(name, value, tmp_path):
    with pytest.raises(SystemExit, match=f"--{name} "):
        tabular.main(**{name: value})
    assert not list(tmp_path.iterdir())
