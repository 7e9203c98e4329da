"""The problems of `make bench-fit` that need no downloaded data set."""

import numpy as np
import pytest

from benchmarks.fit_problems import PROBLEMS_BY_TYPE, select_problems
from wudabench.recipes.tasks import parse_noise


def test_halves_have_equally_many_problems_of_each_type():
    development_types = [input_type for input_type, _ in select_problems(held_out=False)]
    held_out_types = [input_type for input_type, _ in select_problems(held_out=True)]
    assert development_types == held_out_types


def test_halves_cover_every_problem():
    selected = [*select_problems(held_out=False), *select_problems(held_out=True)]
    names = {problem.name for _, problem in selected}
    assert len(names) == sum(map(len, PROBLEMS_BY_TYPE.values()))
    assert len(names) >= 24


@pytest.mark.parametrize("problem", PROBLEMS_BY_TYPE["table"], ids=lambda problem: problem.name)
def test_table_problem_has_its_noise_rate_and_consistent_domains(problem):
    source, is_mislabelled, target = problem.generate_data(seed=0)
    assert len(source.x) == len(source.y)
    assert len(is_mislabelled) == len(source.y)
    assert len(target.x) == len(target.y)
    assert is_mislabelled.mean() == pytest.approx(parse_noise(problem.noise).rate, abs=0.08)
    assert set(target.y) <= set(source.y)
    assert (np.diff(source.y) >= 0).all()
