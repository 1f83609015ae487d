import pytest
import torch
import toy_envs

pytest.register_assert_rewrite("helpers")


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(toy_envs, "STEP_HOOKS", [])
    torch.set_num_threads(1)
    torch.manual_seed(0)
