"""A second device with real numbers and a GPU's rules. Import it first, in a process of its own.

It refuses to mix devices, counts each wait for the host by source line, and with NO_FLOAT64=1
refuses float64 as Apple's GPUs do. It says nothing of kernels, NCCL or autocast.
"""

import collections
import os
import traceback
from pathlib import Path

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils import _pytree as pytree
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

NO_FLOAT64 = bool(os.environ.get("NO_FLOAT64"))
aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_)
WAITING = (aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default)
waits = collections.Counter()
operations = collections.Counter()


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


backend_registration._setup_privateuseone_for_python_backend("sim", Backend())
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device("sim", 0)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_mps = NO_FLOAT64

    def __new__(cls, values):
        if NO_FLOAT64 and values.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        layout = values.shape, values.stride(), values.storage_offset()
        with torch.inference_mode(values.is_inference()):
            self = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        self.held = values
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run(op, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.held.data_ptr()

    def new_tensor(self, data, **options):
        return torch.tensor(data, **{"dtype": self.dtype, "device": DEVICE} | options)

    def __reduce_ex__(self, protocol):
        return self.cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        return self.detach().clone()

    def __format__(self, spec):
        return format(self.cpu(), spec)


class Dispatch(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return run(op, args, kwargs or {})


def run(op, args, kwargs):
    given = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    there, asked = any(isinstance(t, OnDevice) for t in given), kwargs.get("device")
    if not there and (asked is None or asked.type != "sim"):
        return op(*args, **kwargs)
    composite = op.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
    if composite or op.overloadpacket in (aten.to, aten.item):
        with Dispatch():  # inference mode leaves these undecomposed
            whole = op.decompose(*args, **kwargs)
            if whole is not NotImplemented:
                return whole
    on_host = [t for t in given if not isinstance(t, OnDevice) and t.ndim and t.numel()]
    if op.overloadpacket in INDEXING and isinstance(args[0], OnDevice):
        on_host = [t for t in on_host if not any(t is index for index in args[1])]
    if there and on_host and op is not aten.copy_.default:
        raise RuntimeError(f"Expected all tensors to be on the same device: {op}")
    operations[op] += 1
    leaving = asked is not None and asked.type == "cpu"
    if leaving or op in WAITING:
        ours = [f for f in traceback.extract_stack() if "/heldout" in f.filename]
        waits[f"{Path(ours[-1].filename).name}:{ours[-1].lineno}" if ours else "?"] += 1
    real_args, real_kwargs = pytree.tree_map_only(OnDevice, lambda t: t.held, (args, kwargs))
    out = op(
        *real_args, **(real_kwargs | {"device": torch.device("cpu")} if asked else real_kwargs)
    )
    if leaving:
        return out
    same = {id(getattr(t, "held", t)): t for t in given} if op._schema.is_mutable else {}
    return pytree.tree_map_only(
        torch.Tensor, lambda t: same[id(t)] if id(t) in same else OnDevice(t), out
    )


def tensor(*arguments, device=None, **options):
    """With no `device` it follows the default, by which transformers knows that it is on meta."""
    made = _tensor(*arguments, **options)
    return made if device is None else made.to(device)


with torch.device("meta"):  # torch lists its constructors once, and must list its own `tensor`
    torch.tensor([])
_tensor, torch.tensor = torch.tensor, tensor
CPUAccelerator.setup_device = lambda *_: None
SingleDeviceStrategy.root_device = property(lambda _: DEVICE, lambda *_: None)
Dispatch().__enter__()
