import pytest
import scipy.sparse
import torch

from wudabench.networks.layers import RandomStream
from wudabench.networks.views import Views
from wudabench.recipes.settings import make_settings
from wudabench.sparse_rows import SparseRows

IMAGES = torch.rand(2, 50, 3, 20, 20, generator=torch.Generator().manual_seed(0)) - 0.5


def make_views(shape, keys=("a", "b"), has_run_axis=True, **settings):
    return Views(make_settings(settings), shape, RandomStream(keys, "views"), has_run_axis)


def test_strong_view_of_sparse_rows_is_dropout_on_their_dense_form():
    matrix = scipy.sparse.random(30, 200, 0.3, "csr", "float32", random_state=0)
    inputs = SparseRows(matrix, torch.arange(40).view(2, 20) % 30)
    original = inputs.dense()
    view = make_views([200]).eval().draw_strong(inputs).dense()
    assert view.equal(make_views([200]).draw_strong(original))
    assert view.equal(2 * original * (view != 0))
    assert view.count_nonzero() / original.count_nonzero() == pytest.approx(0.5, abs=0.04)
    assert inputs.dense().equal(original)
    assert make_views([200]).draw_weak(inputs) is inputs


@pytest.mark.parametrize("draw", [Views.draw_weak, Views.draw_strong])
@pytest.mark.parametrize("inputs", [IMAGES, IMAGES.flatten(2)], ids=["images", "vectors"])
def test_view_without_a_run_axis_equals_that_of_the_run_in_a_cohort(draw, inputs):
    shape = inputs.shape[2:]
    alone = draw(make_views(shape, ["b"], has_run_axis=False), inputs[1])
    assert alone.equal(draw(make_views(shape), inputs)[1])


def test_weak_view_translates_an_image_unless_the_trunk_crops_it():
    images = torch.zeros_like(IMAGES)
    images[..., 10, 10] = 1
    view = make_views(images.shape[2:]).draw_weak(images)
    torch.testing.assert_close(view[..., 8:13, 8:13].sum(dim=(3, 4)), torch.ones(2, 50, 3))
    assert len(view.flatten(2).argmax(dim=2).unique()) > 5
    assert make_views(images.shape[2:], augment=["crop"]).draw_weak(images) is images


def test_strong_view_erases_a_square_and_differs_between_calls():
    views = make_views(IMAGES.shape[2:])
    view = views.draw_strong(IMAGES)
    pixels = view[:, :, 0].flatten(2)
    erased_counts = (pixels == pixels.mode().values[..., None]).sum(dim=2)
    assert erased_counts.flatten().mode().values == 7 * 7
    assert not view.equal(views.draw_strong(IMAGES))
