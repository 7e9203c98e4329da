import pytest
import torch

from tests.helpers import make_smoke_runs
from wudabench.methods.building import build_for_shape
from wudabench.methods.inference import build_reported_head, compute_head_logits
from wudabench.networks.families import Networks
from wudabench.recipes.loader import ClassReference
from wudabench.recipes.methods import get_built_in_methods, load_method

RECIPE_BY_CLASS = {
    load_method(name).class_path: name for name in sorted(get_built_in_methods())[::-1]
}
METHODS_WITHOUT_REPORTED_HEAD = {"co-teaching", "dividemix", "gearnet", "linear", "shot"}


@pytest.mark.parametrize(
    "name", sorted({*RECIPE_BY_CLASS.values()} - METHODS_WITHOUT_REPORTED_HEAD)
)
@pytest.mark.parametrize(("task", "shape"), [("books-dvd", (20,)), ("synd-mnist", (3, 12, 12))])
def test_reported_head_equals_the_first_head_of_the_method(name, task, shape):
    setup = make_smoke_runs(name, task)[0].setup
    generator = torch.Generator().manual_seed(0)
    method = build_for_shape(setup, shape, 3, ["one key"]).eval()
    head = build_reported_head(setup.code, Networks(setup.settings, shape, 3, ["another"])).eval()
    assert not head.load_state_dict(method.state_dict(), strict=False).missing_keys
    inputs = torch.randn(1, 5, *shape, generator=generator)
    actual, expected = (
        next(iter(compute_head_logits(module, inputs).values())) for module in (head, method)
    )
    assert torch.equal(actual, expected)


def test_user_class_with_a_built_in_name_has_no_reported_head():
    networks = Networks(make_smoke_runs("dann")[0].setup.settings, (20,), 3, [""])
    assert build_reported_head(ClassReference("mine.py:DANN", b""), networks) is None
