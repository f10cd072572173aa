"""A pretend GPU: CPU arithmetic under the rules of a real device.

Its tensors say that they are on cuda:0, and like real ones, they
refuse to become NumPy arrays or to mix with tensors on the host.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

GPU = torch.device("cuda:0")
_MAY_MIX = {"copy_", "to", "__getitem__", "__setitem__", "__set__", "__get__"}


class OnGpu(torch.Tensor):
    is_cpu, device = False, GPU

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        assert name not in ("numpy", "__array__"), "a GPU tensor was read on the host"
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) is torch.Tensor]
        assert name in _MAY_MIX or not any(t.ndim for t in tensors), f"{name} mixed devices"
        if name == "__getitem__":
            assert isinstance(args[0], cls), "a host tensor was indexed from the GPU"
        if name == "cpu":
            return on_host(args[0]).clone()
        if name == "copy_" and not isinstance(args[0], cls):
            return args[0].copy_(on_host(args[1]))
        return super().__torch_function__(function, types, args, kwargs)


class ParameterOnGpu(OnGpu):
    _is_param = True

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = OnGpu.__torch_function__(function, (OnGpu,), args, kwargs)
        is_gradient = function == torch.Tensor.grad.__get__ and result is not None
        return result.as_subclass(OnGpu) if is_gradient else result


def on_host(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.as_subclass(torch.Tensor)


class FakeGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if str(kwargs.get("device")) == str(GPU):
            made = function(*args, **kwargs | {"device": "cpu"})
        elif function is torch.Tensor.to and str(GPU) in map(str, args[1:2]):
            made = args[0]
            if isinstance(made, torch.nn.Parameter):  # modules move theirs in place
                made.__class__ = ParameterOnGpu
        else:
            return function(*args, **kwargs)
        return tree_map_only(
            torch.Tensor,
            lambda t: t if isinstance(t, OnGpu) else t.clone().as_subclass(OnGpu),
            made,
        )
