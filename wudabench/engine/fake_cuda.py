"""A fake CUDA device, which runs the GPU code path with CPU arithmetic.

It rejects the operations that CUDA rejects, and replays graphs without the method's Python code, as
CUDA does. It does not model a real GPU's speed, memory or rounding. A tensor's fake device is an
attribute of its storage.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from wudabench.utils.internals import tree_leaves, tree_map_only

aten = torch.ops.aten
HOST = torch.device("cpu")
# The free and total memory that the fake device reports.
MEMORY_BYTES = 8 * 2**30
# Operators that accept indices on the host for a tensor on a GPU.
INDEXING_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# Tags of operators that synchronise, because the host needs their result's value or shape.
SYNCHRONISING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# The tensor properties that depend on the device, each as a function of the fake device.
DEVICE_PROPERTIES = {
    Tensor.device.__get__: lambda device: device,
    Tensor.is_cuda.__get__: lambda device: device != HOST,  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: lambda device: device == HOST,  # type: ignore[attr-defined]
}
# Functions that build a tensor from host data, and then copy it to the device.
DATA_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
# The unpatched function with which torch's optimisers find the devices of their tensors.
GROUP_BY_DEVICE = Optimizer._group_tensors_by_device_and_dtype


class CudaViolationError(RuntimeError):
    """A real GPU would have raised an error here."""


class FakeGraph:
    """A fixed sequence of operator calls, with fixed Python arguments, on fixed memory."""

    def __init__(self) -> None:
        self.calls: list[tuple[Callable[..., Any], Any, Any, list[Any]]] = []
        self.replay_count = 0

    def record(self, operator: Any, arguments: Any, keywords: Any, output: Any) -> None:
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return
        # Detached aliases keep the current shapes, even if the tensors are later reshaped.
        call = tree_map_only(Tensor, Tensor.detach, (arguments, keywords, tree_leaves(output)))
        self.calls.append((operator, *call))

    def replay(self) -> None:
        self.replay_count += 1
        if self.replay_count == 1:  # Unlike a real capture, recording has run the calls.
            return
        with torch.no_grad(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            for operator, arguments, keywords, outputs in self.calls:
                results = tree_leaves(operator(*arguments, **keywords))
                for output, result in zip(outputs, results):
                    if isinstance(output, Tensor):
                        output.copy_(result)


def get_device(tensor: Tensor) -> torch.device:
    """Return the fake device of `tensor`."""
    return getattr(tensor.untyped_storage(), "fake_device", HOST)


def find_tensors(value: Any) -> list[Tensor]:
    """Return the tensors in the nested containers of `value`."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def get_gpus(value: Any) -> set[torch.device]:
    """Return the fake GPUs of the tensors in `value`."""
    return set(map(get_device, find_tensors(value))) - {HOST}


class FakeKernelMode(TorchDispatchMode):
    """Applies CUDA's rules to each operator, tags its outputs, and records it during a capture."""

    def __init__(self) -> None:
        super().__init__()
        # The device for an operator without tensor inputs. `FakeDeviceMode` sets it for each call.
        self.destination = HOST
        # Whether the call is `tensor[…]`, whichever operator implements it. Set in the same way.
        self.is_subscript = False
        self.graph: FakeGraph | None = None
        self.capture_count = 0

    @contextmanager
    def capture_graph(self, graph: FakeGraph, device: torch.device) -> Iterator[None]:
        """Record into `graph` the operators that run on `device`."""
        self.graph = graph
        self.graph_device = device
        self.capture_count += 1
        try:
            yield
        finally:
            self.graph = None

    def check_sync(self, cause: object) -> None:
        """Raise during a capture, naming `cause` as the operation that synchronises."""
        if self.graph:
            raise CudaViolationError(
                f"{cause} synchronises with the GPU, which a captured iteration must not do"
            )

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            return self._run_operator(operator, arguments, keywords or {})

    def _run_operator(self, operator: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        inputs = find_tensors((arguments, keywords))
        gpus = get_gpus(inputs)
        if gpus:
            self._check_operator(operator, arguments, inputs, gpus)
        output = operator(*arguments, **keywords)
        device = next(iter(gpus), HOST if inputs else self.destination)
        if device == HOST:
            return output
        input_storages = [tensor.untyped_storage() for tensor in inputs]
        for storage in (tensor.untyped_storage() for tensor in find_tensors(output)):
            if not any(storage is other for other in input_storages):
                storage.fake_device = device  # type: ignore[attr-defined]
        if self.graph:
            if device != self.graph_device:
                raise CudaViolationError(f"work on {device} is captured on {self.graph_device}")
            arguments, keywords = _clone_host_tensors((arguments, keywords))
            self.graph.record(operator, arguments, keywords, output)
        return output

    def _check_operator(
        self, operator: Any, arguments: Any, inputs: list[Tensor], gpus: set[Any]
    ) -> None:
        packet = operator.overloadpacket
        # A host scalar may be combined with any tensor, unless the operator writes to it.
        host_tensors = [tensor for tensor in inputs if get_device(tensor) == HOST and tensor.ndim]
        alias_info = next(iter(operator._schema.arguments)).alias_info
        writes_to_host = alias_info and alias_info.is_write and not get_gpus(arguments[0])
        if host_tensors or writes_to_host or len(gpus) > 1:
            takes_host_indices = (self.is_subscript or packet in INDEXING_OPERATORS) and get_gpus(
                arguments[0]
            )
            if not (packet is aten.copy_ or takes_host_indices):
                raise CudaViolationError(f"{packet} is given tensors on different devices")
            self.check_sync(f"{packet}, with a tensor on the host,")
        if packet in INDEXING_OPERATORS:
            has_mask = any(index.dtype == torch.bool for index in find_tensors(arguments[1]))
            fills_with_scalar = packet is not aten.index and not get_gpus(arguments[2])
            if has_mask and not fills_with_scalar:
                self.check_sync("indexing by a mask")
        elif SYNCHRONISING_TAGS.intersection(operator.tags):
            self.check_sync(
                "reading a tensor's value" if packet is aten._local_scalar_dense else packet
            )


def _clone_host_tensors(value: Any) -> Any:
    """Clone the host tensors in `value`, because a kernel receives a host scalar by value."""
    return tree_map_only(
        Tensor, lambda tensor: tensor.clone() if get_device(tensor) == HOST else tensor, value
    )


class FakeDeviceMode(TorchFunctionMode):
    """Emulates the Python API of devices: `.device`, `.to(…)` and `device=` arguments."""

    def __init__(self, kernels: FakeKernelMode) -> None:
        super().__init__()
        self.kernels = kernels
        self.current_device = torch.device("cuda", 0)

    def resolve_device(self, name: Any) -> torch.device:
        """Return the device for the index or name `name`. "cuda" means the current GPU."""
        device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
        return self.current_device if device.type == "cuda" and device.index is None else device

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = dict(keywords or {})
        if function in DEVICE_PROPERTIES:
            return DEVICE_PROPERTIES[function](get_device(arguments[0]))
        if function in (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as):
            return self._convert_tensor(function, *arguments, **keywords)
        if function is torch._C._nn._parse_to:
            return function(*arguments, **keywords)
        device = next(iter(get_gpus((arguments, keywords))), HOST)
        if device != HOST:
            if function in (Tensor.numpy, Tensor.__array__):
                raise CudaViolationError("a tensor on a GPU cannot be read by NumPy")
            if function is Tensor.tolist:
                self.kernels.check_sync("tolist()")
            if function is torch.nn.functional.one_hot:
                function = _encode_one_hot
        requested_device = keywords.get("device")
        if requested_device is not None and self.resolve_device(requested_device).type != "meta":
            device = self.resolve_device(requested_device)
            keywords["device"] = HOST
        if function in DATA_CONSTRUCTORS:
            return self._move_tensor(function(*arguments, **keywords), device)
        self.kernels.destination = device
        self.kernels.is_subscript = function in (Tensor.__getitem__, Tensor.__setitem__)
        try:
            result = function(*arguments, **keywords)
        finally:
            self.kernels.destination = HOST
        return self._move_tensor(result, device) if keywords.get("device") is HOST else result

    def _convert_tensor(
        self, function: Any, tensor: Tensor, *arguments: Any, **keywords: Any
    ) -> Tensor:
        if function is Tensor.cpu:
            return self._move_tensor(tensor, HOST)
        if function is Tensor.cuda:
            return self._move_tensor(
                tensor, self.resolve_device(arguments[0] if arguments else "cuda")
            )
        copy = keywords.pop("copy", False)
        device, dtype, _, layout = torch._C._nn._parse_to(*arguments, **keywords)
        if arguments and isinstance(arguments[0], Tensor):
            device = get_device(arguments[0])
        layout = layout or torch.preserve_format
        tensor = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout)
        return self._move_tensor(tensor, self.resolve_device(device)) if device else tensor

    def _move_tensor(self, tensor: Any, device: torch.device) -> Any:
        if not isinstance(tensor, Tensor) or get_device(tensor) == device:
            return tensor
        self.kernels.check_sync("a copy between the host and the GPU")
        return _DeviceCopy.apply(tensor, device)


class _DeviceCopy(torch.autograd.Function):
    """A differentiable copy to another fake device."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, device: torch.device) -> Tensor:
        ctx.origin = get_device(tensor)
        copy = tensor.clone()
        copy.untyped_storage().fake_device = device  # type: ignore[attr-defined]
        return copy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _DeviceCopy.apply(gradient, ctx.origin), None


def _encode_one_hot(labels: Tensor, num_classes: int = -1) -> Tensor:
    """Behave like CUDA's `one_hot`. The CPU's reads `labels` to validate them."""
    class_count = num_classes if num_classes >= 0 else int(labels.max()) + 1
    return (labels[..., None] == torch.arange(class_count)).long()


def _group_by_fake_device(tensor_lists: Any, with_indices: bool = False) -> dict[Any, Any]:
    """Group an optimiser's tensors by dtype and fake device. Torch's C++ sees only the real one."""
    groups: Any = GROUP_BY_DEVICE(tensor_lists, with_indices)
    return {(get_device(group[0][0][0]), dtype): group for (_, dtype), group in groups.items()}


@contextmanager
def use_fake_cuda(gpu_count: int = 1) -> Iterator[FakeKernelMode]:
    """Replace any real GPUs with `gpu_count` fake ones, from `cuda:0` on."""
    kernels = FakeKernelMode()
    device_mode = FakeDeviceMode(kernels)

    @dataclass
    class Stream:
        device: Any = None

        def __post_init__(self) -> None:
            self.device = device_mode.resolve_device(self.device or "cuda")

        def wait_stream(self, other: Any) -> None:
            """Do nothing: fake kernels are synchronous."""

    default_streams: list[Stream] = []

    def capture(graph: FakeGraph, stream: Stream | None = None) -> Any:
        default_streams.append(Stream())  # As in torch, the first default stream persists.
        return kernels.capture_graph(graph, (stream or default_streams[0]).device)

    def set_device(device: Any) -> None:
        device_mode.current_device = device_mode.resolve_device(device)

    cuda_patch = patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: gpu_count,
        set_device=set_device,
        current_device=lambda: device_mode.current_device.index,
        get_device_name=lambda device=None: "fake CUDA device",
        mem_get_info=lambda device=None: (MEMORY_BYTES, MEMORY_BYTES),
        # Autocast for CUDA leaves these tensors alone, so everything stays in fp32.
        is_bf16_supported=lambda including_emulation=True: True,
        get_rng_state_all=list,
        synchronize=lambda device=None: kernels.check_sync("synchronize()"),
        empty_cache=lambda: None,
        Stream=Stream,
        current_stream=Stream,
        stream=nullcontext,
        CUDAGraph=FakeGraph,
        graph=capture,
    )
    with (
        cuda_patch,
        patch.object(
            Optimizer, "_group_tensors_by_device_and_dtype", staticmethod(_group_by_fake_device)
        ),
        patch("torch.accelerator.current_accelerator", return_value=None),
        patch("pytorch_lightning.accelerators.cuda._clear_cuda_memory"),
        patch("wudabench.engine.devices.count_visible_gpus", return_value=gpu_count),
        patch("wudabench.networks.autograd.load_triton_kernels", return_value=None),
        kernels,
        device_mode,
    ):
        yield kernels
