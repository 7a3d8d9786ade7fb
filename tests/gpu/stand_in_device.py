"""A second torch device that computes on the CPU, for machines without a GPU.

Like a GPU, it refuses to mix its tensors with the host's or to show them to NumPy, and it counts each time that the
host would have to wait for it. Triton's kernels run on it in the interpreter. Importing this registers it for good.
"""

import contextlib
import traceback

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend
from triton.runtime.jit import mangle_type

from cimc.ir.following import Mailbox
from cimc.ops import accelerator

aten = torch.ops.aten
SIZED_BY_VALUES = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2)
waits, launches = [], []


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


_setup_privateuseone_for_python_backend("standin", Backend())
DEVICE = torch.device("standin", 0)


class Held(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        held = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        held.values_ = values
        return held

    def __repr__(self):
        return f"Held({self.values_})"

    def __tensor_flatten__(self):
        return ["values_"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Held(parts["values_"])

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, values):
        return torch.tensor(values, dtype=self.dtype).to(DEVICE)

    def numpy(self, force=False):
        return (self.detach().cpu() if force else torch.empty(0, device="meta")).numpy()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def wait(why):
    ours = [each for each in traceback.extract_stack() if "/cimc/" in each.filename]
    waits.append(f"{why} at {ours[-1].filename}:{ours[-1].lineno}" if ours else why)


def dispatch(func, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    here, wanted = any(isinstance(each, Held) for each in tensors), kwargs.get("device")
    stays = here if wanted is None else wanted.type == DEVICE.type
    if not (here or stays):
        return func(*args, **kwargs)
    packet, foreign = func.overloadpacket, [each for each in tensors if each.ndim and not isinstance(each, Held)]
    if packet in (aten._to_copy, aten.copy_):
        stays = stays if packet is aten._to_copy else isinstance(args[0], Held)
        if not stays or (foreign and not (kwargs.get("non_blocking") or args[2:] == (True,))):
            wait("a copy")
    elif packet in (aten.index, aten.index_put_) and isinstance(args[0], Held):
        if foreign or (packet is aten.index and any(each.dtype == torch.bool for each in tensors[1:])):
            wait("an index")
    elif foreign and wanted is None:
        raise RuntimeError(f"{func} mixes tensors of the host and of the device")
    elif packet in SIZED_BY_VALUES:
        wait(str(func))
    plain_args, plain_kwargs = tree_map_only(Held, lambda each: each.values_, (args, kwargs))
    result = func(*plain_args, **plain_kwargs | ({"device": "cpu"} if stays and wanted else {}))
    if not stays:
        return result
    if func._schema.is_mutable and not func._schema.returns:
        return None
    result = tree_map(lambda each: Held(each) if isinstance(each, torch.Tensor) else each, result)
    return return_and_correct_aliasing(func, args, kwargs, result) if here else result


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


def swap(one, other):
    """Moves a parameter and keeps it one object, as on a GPU. torch's own refuses a tensor that is referred to."""
    one.__class__, other.__class__ = other.__class__, one.__class__
    one.__dict__, other.__dict__ = other.__dict__, one.__dict__
    torch._C._swap_tensor_impl(one, other)


@contextlib.contextmanager
def in_use():
    real = accelerator.launch

    def launch(name, programs, *arguments, **constants):
        assert all(isinstance(each, Held) for each in arguments if isinstance(each, torch.Tensor)), name
        plain = tree_map_only(Held, lambda each: each.values_, arguments)
        launches.append((name, list(map(mangle_type, plain)), constants))
        with torch.utils._python_dispatch._disable_current_modes():
            real(name, programs, *plain, **constants)

    accelerator.launch, accelerator.DEVICES = launch, (DEVICE.type,)
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.utils.swap_tensors = swap
    # A tensor here is a subclass already, and so cannot become a messenger as a GPU's does.
    make_mailbox = Mailbox.__init__
    Mailbox.__init__ = lambda self, model, device: make_mailbox(self, model, torch.device("cpu"))
    with Factories():
        yield DEVICE
