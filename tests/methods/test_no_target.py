import pytest
import torch

from tests.helpers import make_smoke_runs, train_module


@pytest.mark.parametrize(("method", "expect_equal"), [("no-target", True), ("source-only", False)])
def test_state_is_independent_of_the_target_only_for_no_target(method, expect_equal, tmp_path):
    states = []
    for target in ("toy-reviews-1", "toy-reviews-2"):
        recipe = tmp_path / f"{target}.yaml"
        recipe.write_text(
            f"extends: sentiment\ntasks:\n  pair: {{source: toy-reviews-0, target: {target}}}"
        )
        states.append(train_module(make_smoke_runs(method, str(recipe))).state_dict())
    first, second = states
    assert all(torch.equal(first[name], second[name]) for name in first) == expect_equal
