"""A pretend GPU: CPU arithmetic under the rules of a real device.

Its tensors say that they are on cuda:0. Like real ones, they refuse to become NumPy arrays, or to
mix with tensors and parameters on the host. `FakeGpu.copies` counts what is sent to it.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves, tree_map_only

GPU = torch.device("cuda:0")
_MAY_MIX = {"copy_", "to", "__getitem__", "__setitem__", "__set__", "__get__"}


class OnGpu(torch.Tensor):
    is_cpu, device = False, GPU

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "numpy" and kwargs.get("force"):
            return on_host(args[0]).numpy(force=True).copy()
        assert name not in ("numpy", "__array__"), "a GPU tensor was read on the host"
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        is_mixed = any(
            tensor.ndim and not isinstance(tensor, cls) for tensor in map(_bare, tensors)
        )
        assert name in _MAY_MIX or not is_mixed, f"{name} mixed devices"
        if name == "__getitem__":
            assert isinstance(args[0], cls), "a host tensor was indexed from the GPU"
        if name == "cpu" or (name == "to" and "cpu" in map(str, args[1:2])):
            return on_host(args[0]).clone()
        if name == "copy_" and not isinstance(args[0], cls):
            return args[0].copy_(on_host(args[1]))
        if function == torch.Tensor.grad.__get__:
            gradient = super().__torch_function__(function, (cls,), args, kwargs)
            return None if gradient is None else gradient.as_subclass(OnGpu)
        return super().__torch_function__(function, (cls,), args, kwargs)


def _bare(tensor):
    """One on the GPU stands in as a scalar, since asking for its shape would come back here."""
    return _SCALAR if isinstance(tensor, OnGpu) else tensor


_SCALAR = torch.zeros(())


def on_host(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.as_subclass(torch.Tensor)


class FakeGpu(TorchFunctionMode):
    copies = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        default = _device.CURRENT_DEVICE if function in _device._device_constructors() else None
        if str(kwargs.get("device") or default) == str(GPU):
            made = function(*args, **kwargs | {"device": "cpu"})
        elif function is torch.Tensor.to and str(GPU) in map(str, args[1:2]):
            made = args[0]
            if isinstance(made, torch.nn.Parameter):  # modules move theirs in place
                made.__class__, made._is_param = OnGpu, True
        else:
            return function(*args, **kwargs)
        return tree_map_only(torch.Tensor, self._sent, made)

    def _sent(self, tensor):
        if isinstance(tensor, OnGpu):
            return tensor
        self.copies += 1
        return tensor.detach().clone().as_subclass(OnGpu).requires_grad_(tensor.requires_grad)
