"""A pretend CUDA device: tensors say `cuda:0`, hold real numbers on the CPU, and refuse what CUDA refuses.

`with pretend_cuda():` runs the product's own `device.type == "cuda"` branches, with CUDA's autocast
lists. A CUDA graph is a tape of kernels: replay runs no Python of the product and uses the captured buffers.
"""

import contextlib
import os
import re
import sys
import types
import weakref
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
import torch._dynamo  # before the patches, which its tables of functions would trip over
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

# To C++ and autograd the device is a private backend: with a real `cuda` one, backward() asks the driver.
backend = backend_registration._DummyBackendModule()
backend.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
backend.is_available = lambda: False  # so that the loaders do not try to pin
backend_registration._setup_privateuseone_for_python_backend("pretend", backend)
aten, GPU, CPU = torch.ops.aten, torch.device("pretend", 0), torch.device("cpu")
COPIES = {aten.copy_.default, aten._to_copy.default, aten._foreach_copy_.default}
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default}
WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
seen = types.SimpleNamespace(kernels=Counter(), syncs=Counter(), captured=[], replays=0, tape=None)
pinned = weakref.WeakValueDictionary()


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    device, is_cuda = torch.device("cuda", 0), True

    def __new__(cls, host):
        self = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=GPU
        )
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, func, _, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})

    @property
    def data(self):
        return torch._C.TensorBase.data.__get__(self)

    @data.setter
    def data(self, other):
        torch._C.TensorBase.data.__set__(self, other)
        self.host = other.host

    def data_ptr(self):
        return self.host.data_ptr()

    def numpy(self, **_):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")

    def tolist(self):
        return self.cpu().tolist()

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __repr__(self):
        return f"OnGpu({tuple(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return memo.setdefault(id(self), copy)


def where():
    frame = sys._getframe()
    while frame and "/uwfmil/" not in frame.f_code.co_filename:
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/uwfmil/')[2]}:{frame.f_lineno}" if frame else "?"


def sync(what):
    if seen.tape is not None:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what} at {where()})")
    seen.syncs[where()] += 1


def written(func, args, kwargs):
    given = {**dict(zip((a.name for a in func._schema.arguments), args, strict=False)), **kwargs}
    names = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    return [t for t in tree_leaves([given.get(name) for name in names]) if isinstance(t, torch.Tensor)]


def check(func, args, kwargs, leaves, to):
    theirs = [t for t in leaves if isinstance(t, OnGpu)]
    hosts = [t for t in leaves if isinstance(t, torch.Tensor) and not isinstance(t, OnGpu)]
    if func in COPIES:
        crosses = (hosts and (theirs or to == "pretend")) or to == "cpu"
        if crosses and (seen.tape is not None or not (kwargs.get("non_blocking") or args[2:] == (True,))):
            sync("a copy between host and device")
        return
    if func in INDEXING and isinstance(args[0], OnGpu):
        indices = [i for i in args[1] if i is not None]
        if any(i.dtype == torch.bool or not isinstance(i, OnGpu) for i in indices):
            sync("a host or boolean index")
        hosts = [t for t in hosts if not any(t is i for i in indices)]
    elif WAITS.intersection(func.tags):
        sync(func)
    scalars_pass = torch.Tag.pointwise in func.tags or func in INDEXING or "fill" in str(func) or "foreach" in str(func)
    strays = [t for t in hosts if t.ndim or not scalars_pass]
    if theirs and (strays or any(not isinstance(t, OnGpu) for t in written(func, args, kwargs))):
        raise RuntimeError(f"Expected all tensors to be on the same device, cuda:0 and cpu ({func} at {where()})")
    if any(isinstance(g, torch.Generator) and g.device.type == "cpu" for g in leaves):
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' (at {where()})")
    if func is aten.native_layer_norm.default and args[2] is not None and args[2].dtype != args[0].dtype:
        raise RuntimeError(f"expected scalar type {args[0].dtype} but found {args[2].dtype} (at {where()})")
    if func in (aten._fused_adam_.default, aten._fused_adamw_.default):
        for row in zip(*args[:4], strict=False):
            if len({(t.dtype, tuple(s for s, n in zip(t.stride(), t.shape, strict=False) if n > 1)) for t in row}) > 1:
                raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")


def kernel(func, args, kwargs):
    """Products are summed in fp32, as a GPU's are. A CPU with no bf16 of its own would take forty times as long."""
    if func not in PRODUCTS or args[0].dtype not in (torch.bfloat16, torch.float16):
        return func(*args, **kwargs)
    if any(isinstance(t, torch.Tensor) and t.dtype != args[0].dtype for t in args):
        raise RuntimeError(f"expected every operand of {func} to be {args[0].dtype} (at {where()})")
    return func(*(t.float() if isinstance(t, torch.Tensor) else t for t in args), **kwargs).to(args[0].dtype)


def dispatch(func, args, kwargs):
    leaves, to = tree_leaves((args, kwargs)), getattr(kwargs.get("device"), "type", None)
    if kwargs.get("pin_memory"):
        result = func(*args, **{**kwargs, "pin_memory": False})
        return pinned.setdefault(id(result), result)
    wrappers = {id(t.host): t for t in leaves if isinstance(t, OnGpu)}
    if not wrappers and to != "pretend":
        return func(*args, **kwargs)
    check(func, args, kwargs, leaves, to)
    changed = written(func, args, kwargs) if func._schema.is_mutable else []
    host_args, host_kwargs = tree_map(lambda t: t.host if isinstance(t, OnGpu) else t, (args, kwargs))
    if to:
        host_kwargs["device"] = CPU
    if seen.tape is not None:
        for tensor in changed:
            key = tensor.host.untyped_storage().data_ptr()
            if key not in seen.undo:
                seen.undo[key] = tensor.host.untyped_storage(), tensor.host.untyped_storage().clone()
    result = kernel(func, host_args, host_kwargs)
    reshapes = func.is_view or torch.Tag.inplace_view in func.tags or func is aten._unsafe_view.default
    if not reshapes and not isinstance(result, int | float):
        seen.kernels[func] += 1
        if seen.tape is not None:
            # As they are now: a later squeeze_ must not change what the tape holds.
            frozen = (host_args, host_kwargs, None if changed else result)
            seen.tape.append((func, *tree_map(lambda t: t.detach() if isinstance(t, torch.Tensor) else t, frozen)))
    if to == "cpu":
        return result

    def wrap(t):
        if not isinstance(t, torch.Tensor):
            return t
        if not changed or id(t) not in wrappers:
            return OnGpu(t)
        old = wrappers[id(t)]
        if isinstance(old, OnGpu) and (old.shape, old.stride()) != (t.shape, t.stride()):  # squeeze_, resized out=
            with torch.no_grad():
                torch._C.TensorBase.data.__set__(old, OnGpu(t))
        return old

    return args[0] if func is aten.copy_.default else tree_map(wrap, result)


class Mode(TorchDispatchMode):
    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        return dispatch(func, args, kwargs or {})


class Renaming(TorchFunctionMode):
    def __torch_function__(self, func, _, args=(), kwargs=None):
        def renamed(value):
            return GPU if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        kwargs = {name: renamed(value) for name, value in (kwargs or {}).items()}
        if func is torch.Tensor.cuda:
            return args[0].to(GPU)
        return func(*(map(renamed, args) if func is torch.Tensor.to else args), **kwargs)


def cuda_autocast_rules():
    """CUDA's lists of operations, which are not the CPU's, from the header that torch ships."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", "")
    key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
    rest, listed = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    rest.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")

    def casting(op, lower):
        def cast(*args, **kwargs):
            dtype = torch.get_autocast_dtype("pretend") if lower else torch.float32
            eligible = lambda t: isinstance(t, OnGpu) and t.is_floating_point() and t.dtype != torch.float64  # noqa: E731
            with torch._C._ExcludeDispatchKeyGuard(key):
                args, kwargs = tree_map(lambda t: t.to(dtype) if eligible(t) else t, (args, kwargs))
                return op(*args, **kwargs)

        return cast

    for rule in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE"):
        for name, overload in re.findall(
            r"_\((\w+)(?:, (\w+))?\)", re.search(rf"AT_FORALL_{rule}\(_\)(.*)", header)[1]
        ):
            op = getattr(getattr(aten, name), overload or "default")
            listed.impl(op, casting(op, rule.startswith("LOWER")), "AutocastPrivateUse1")
    return rest, listed


_rules, _autocast = cuda_autocast_rules(), torch.autocast.__init__


def autocast(self, device_type, *args, **kwargs):
    _autocast(self, "pretend" if device_type == "cuda" else device_type, *args, **kwargs)


class Graph:
    @torch.no_grad()
    def replay(self):
        seen.replays += 1
        with torch.utils._python_dispatch._disable_current_modes():
            for func, args, kwargs, kept in self.tape:
                result = kernel(func, args, kwargs)
                if kept is not None:
                    for buffer, values in zip(tree_leaves(kept), tree_leaves(result), strict=False):
                        if buffer is not None:
                            buffer.copy_(values)


@contextlib.contextmanager
def capturing(graph, **_):
    """Capture runs nothing: what was written is put back, and what was made is NaN until a replay."""
    seen.tape, seen.undo = [], {}
    try:
        yield
    finally:
        graph.tape, seen.tape = seen.tape, None
        seen.captured.append(len(graph.tape))
        with torch.utils._python_dispatch._disable_current_modes(), torch.no_grad():
            for storage, before in seen.undo.values():
                storage.copy_(before)
            for made in tree_leaves([kept for *_, kept in graph.tape]):
                if made is not None and made.is_floating_point():
                    made.data.fill_(torch.nan)


def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """Choosing a CUDA attention kernel asks the driver, so this is the arithmetic, in autocast's dtype."""
    if not q.is_cuda:
        return _attention(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    dtype = torch.get_autocast_dtype("pretend") if torch.is_autocast_enabled("pretend") else q.dtype
    with torch.autocast("cuda", enabled=False):
        q, k, v = (t.to(dtype).float() for t in (q, k, v))
        scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
        if attn_mask is not None:
            scores = scores.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        return (scores.softmax(-1) @ v).to(dtype)


_attention = torch.nn.functional.scaled_dot_product_attention


@contextlib.contextmanager
def pretend_cuda(major=9, free=40 << 30):
    nothing = lambda *a, **k: None  # noqa: E731
    stream = types.SimpleNamespace(wait_stream=nothing)
    card = types.SimpleNamespace(major=major, minor=0, name="Pretend GPU", uuid="0", total_memory=free)
    cuda = {
        "_lazy_init": nothing, "is_available": lambda: True, "device_count": lambda: 1, "current_device": lambda: 0,
        "set_device": lambda *a: None, "synchronize": lambda *a: sync("synchronize"),
        "mem_get_info": lambda *a: (free, free),
        "get_device_properties": lambda *a: card, "get_device_name": lambda *a: card.name,
        "get_device_capability": lambda *a: (major, 0), "is_current_stream_capturing": lambda: seen.tape is not None,
        "empty_cache": nothing,
        "Stream": lambda: stream, "current_stream": lambda *a: stream, "stream": lambda s: contextlib.nullcontext(),
        "CUDAGraph": Graph, "graph": capturing,
    }  # fmt: skip
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(mock.patch("torch.cuda.graphs.graph_pool_handle", nothing))
        stack.enter_context(mock.patch("torch.nn.functional.scaled_dot_product_attention", attention))
        stack.enter_context(mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cuda:0"))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        for get, put, value in (
            (torch._C._only_lift_cpu_tensors, torch._C._set_only_lift_cpu_tensors, True),
            (torch.__future__.get_swap_module_params_on_conversion,
             torch.__future__.set_swap_module_params_on_conversion, True),
        ):  # fmt: skip
            stack.callback(put, get())
            put(value)
        stack.enter_context(mock.patch.object(torch.autocast, "__init__", autocast))
        stack.enter_context(Mode())
        stack.enter_context(Renaming())
        yield seen
