"""Under scripts/simulate, runs kiln.torch's kernels on CPU tensors, which DLPack describes as the GPU's."""

import ctypes

from tensors import torch, use_host

import kiln.torch.transformers._warming  # noqa: F401  (and with it every other module)
from kiln._native import TorchHost

CUDA = 2
Describe = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
CurrentStream = ctypes.PYFUNCTYPE(
    ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p)
)


class ExchangeTable(ctypes.Structure):
    _fields_ = [
        ("header_and_owning_functions", ctypes.c_void_p * 5),
        ("describe", Describe),
        ("current_stream", CurrentStream),
    ]


class TensorHead(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device", ctypes.c_int32)]


NAME = b"dlpack_exchange_api"
read_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
make_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
adopt = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_size_t)(
    ("kiln_simulator_adopt", ctypes.CDLL("libcuda.so.1"))
)
stock = ExchangeTable.from_address(read_capsule(torch.Tensor.__dlpack_c_exchange_api__, NAME))


@Describe
def describe(tensor, address):
    try:
        stock.describe(tensor, address)
        storage = tensor.untyped_storage()
        adopt(storage.data_ptr(), storage.nbytes())
    except RuntimeError:
        return -1
    head = TensorHead.from_address(address)
    head.device_type, head.device = CUDA, 0
    return 0


@CurrentStream
def current_stream(device_type, device, stream):
    stream[0] = None
    return 0


table = ExchangeTable(stock.header_and_owning_functions, describe, current_stream)


def new_empty(like, size, **options):
    """A workspace is poisoned, and aligned as CUDA's allocator has it."""
    if options.get("dtype") != torch.uint8:
        return like.new_empty(size, **options)
    memory = torch.full((size + 256,), 0xFF, dtype=torch.uint8)
    return memory[-memory.data_ptr() % 256 :][:size]


def install(monkeypatch):
    monkeypatch.setattr(
        torch.Tensor, "__dlpack_c_exchange_api__", make_capsule(ctypes.addressof(table), NAME, None)
    )
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty", new_empty)
        host = TorchHost()
    use_host(monkeypatch, host)
