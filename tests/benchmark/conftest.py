"""Its presence puts this directory, and so study_helpers, on the import path of the subdirectories' tests."""

import pytest

pytest.register_assert_rewrite("study_helpers")
