"""The three RAA definitions against closed forms. test_single_files.py checks that both scripts' are identical."""

import pytest
import torch
from torch.linalg import matrix_norm
from torch.testing import assert_close

from raa_td3_continuous import AdaptiveRestart, anderson_coefficients, progressive_target

parametrize_seeds = pytest.mark.parametrize("seed", range(10))


def make_float64(values):
    return torch.tensor(values, dtype=torch.float64)


def make_random_problem(seed):
    """Correlated residuals, as neighbouring targets have, and a lam from 1e-4 to 1."""
    torch.manual_seed(seed)
    m = 2 + seed % 7
    return (torch.randn(1, 40) + 0.3 * torch.randn(m, 40)).double(), 10 ** (-4 * torch.rand(()).item())


def test_single_target_has_weight_one():
    assert anderson_coefficients(torch.randn(1, 9), 0.1).tolist() == [1.0]


def test_two_targets_match_worked_example():
    # G = [[5, 2], [2, 1]] / 2.5; with lam 0.4, G + lam I is proportional to [[6, 2], [2, 2]].
    residuals = make_float64([[2, 1], [1, 0]])
    assert_close(anderson_coefficients(residuals, 0.4), make_float64([0, 1]))
    assert_close(anderson_coefficients(residuals, 0.0), make_float64([-0.5, 1.5]))


def test_weights_match_the_authors_solver():
    residuals = make_float64([[3, -1, 2, 0, 4, -2], [2, -1, 2, 1, 3, -1], [2, 0, 1, 1, 1, -1]])
    assert anderson_coefficients(residuals, 0.001).tolist() == pytest.approx([-0.59696, 0.29894, 1.29802], abs=2e-5)
    assert anderson_coefficients(residuals, 0.1).tolist() == pytest.approx([-0.39166, 0.27482, 1.11684], abs=2e-5)


def test_orthogonal_residuals_are_weighted_by_inverse_square():
    assert_close(anderson_coefficients(make_float64([1, 2, 4]).diag(), 0.0), make_float64([16, 4, 1]) / 21)


@parametrize_seeds
def test_weights_solve_the_kkt_system(seed):
    delta, lam = make_random_problem(seed)
    m, gram = len(delta), delta @ delta.T
    kkt = torch.ones(m + 1, m + 1).double()
    kkt[:m, :m], kkt[m, m] = 2 * (gram / gram.mean() + lam * torch.eye(m).double()), 0
    assert_close(anderson_coefficients(delta, lam), torch.linalg.solve(kkt, make_float64([0] * m + [1]))[:m])


@pytest.mark.parametrize("lam", [1e9, 1e308])
def test_a_large_lam_gives_uniform_weights(lam):
    assert_close(anderson_coefficients(torch.randn(5, 30), lam), torch.full((5,), 0.2))


@pytest.mark.parametrize("scale", [1e-200, 1e-20, 1e20, 1e200])
def test_weights_are_invariant_to_residual_scale(scale):
    delta, lam = make_random_problem(3)
    assert_close(anderson_coefficients(delta * scale, lam), anderson_coefficients(delta, lam))


@parametrize_seeds
def test_weights_satisfy_both_bounds_of_proposition_1(seed):
    exact, lam = make_random_problem(seed)
    noisy = exact + 0.01 * torch.randn_like(exact)
    ridge = lam * (noisy @ noisy.T).mean()
    alpha, regularized = anderson_coefficients(exact, 0.0), anderson_coefficients(noisy, lam)
    assert regularized.norm() <= ((ridge + matrix_norm(noisy, 2) ** 2) / (len(exact) * ridge)).sqrt()
    gap = matrix_norm(noisy @ noisy.T - exact @ exact.T, 2)
    assert (regularized - alpha).norm() <= (gap + ridge) / ridge * alpha.norm()


@pytest.mark.parametrize("lam", [0.0, 1e-3, 1e308])
def test_degenerate_residuals_give_finite_weights(lam):
    row = torch.randn(1, 400)
    cases = [0 * row, torch.zeros(5, 4), row.repeat(5, 1), torch.cat([row, -row]), torch.cat([row, 0 * row])]
    for residuals in [*cases, torch.randn(9, 2), 1e-20 * torch.randn(5, 9), 1e20 * torch.randn(5, 9)]:
        alpha = anderson_coefficients(residuals, lam)
        assert alpha.isfinite().all()
        assert alpha.sum().item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("shape", [(5, 9, 1), (9,)])
def test_residuals_of_another_rank_raise_an_error_with_the_expected_shape(shape):
    with pytest.raises(ValueError, match=r"shape \[m, N\], not \[.*9"):
        anderson_coefficients(torch.randn(shape), 0.1)


def test_progressive_target_matches_worked_example():
    y = progressive_target(
        make_float64([[1, 2], [3, 4]]), make_float64([[5, 6], [7, 12]]), make_float64([-1, 2]), beta=0.25
    )
    assert y.tolist() == [-4 + 2 * 6, -5 + 2 * 10]


def record_depths(restart, residuals):
    return [restart.record(torch.tensor(float(residual))) or restart.depth for residual in residuals]


def test_restart_resets_depth_when_the_residual_sum_grows():
    restart = AdaptiveRestart(m=3, period=2)
    assert restart.depth == 1
    # Sums by period: 8, 6, 6 (equal: no restart), 7 (restart), 99 (no previous sum), 98, 99 (restart).
    residuals = [4, 4, 1, 5, 3, 3, 6, 1, 90, 9, 90, 8, 0, 99]
    assert record_depths(restart, residuals) == [2, 3, 3, 3, 3, 3, 3, 1, 2, 3, 3, 3, 3, 1]
    assert restart.restarts == 2


def test_period_zero_never_restarts():
    assert record_depths(AdaptiveRestart(m=3, period=0), range(6)) == [2, 3, 3, 3, 3, 3]
