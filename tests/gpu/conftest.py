import pytest
import torch

from wudabench.engine.fake_cuda import use_fake_cuda


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """Run the test on the fake CUDA device, and with `-m gpu` on a real one."""
    if request.param == "fake":
        with use_fake_cuda():
            yield torch.device("cuda", 0)
    else:
        with torch.backends.cudnn.flags(enabled=False):  # Its kernels are not deterministic.
            yield torch.device("cuda", 0)
