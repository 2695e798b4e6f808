"""Device arrays and the search for NCCL, on the fake driver and the fake NCCL."""

import ctypes
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from nccl_stub import Communicator, InvalidArgumentError, local_rank
from numpy.testing import assert_array_equal
from support import DEADLINE, ROOT, launched, output_of, program


@pytest.fixture(scope="module")
def fakes(tmp_path_factory):
    """A folder with the driver, and with NCCL where pip puts it."""
    folder, built = tmp_path_factory.mktemp("fakes"), ROOT / "target/tmp/fakes"
    subprocess.run(
        ["cargo", "build", "-qp", "fake-cuda", "-p", "fake-nccl", "--target-dir", built], cwd=ROOT, check=True
    )
    (folder / "nvidia/nccl/lib").mkdir(parents=True)
    shutil.copy(built / "debug/libfake_cuda.so", folder / "libcuda.so.1")
    shutil.copy(built / "debug/libfake_nccl.so", folder / "nvidia/nccl/lib/libnccl.so.2")
    return str(folder)


class DeviceArray:
    """A copy of a NumPy array on the fake device. It exports NumPy's capsule, pointed at that copy."""

    def __init__(self, values, device):
        self.values, self.device, self.address = values.copy(), device, ctypes.c_void_p()
        self.driver, self.size, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(values.nbytes), ctypes.c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self.call("cuCtxSetCurrent", context)
        self.call("cuMemAlloc_v2", ctypes.byref(self.address), self.size)
        self.call("cuMemcpyHtoD_v2", self.address, self.values.ctypes, self.size)

    def call(self, name, *arguments):
        assert getattr(self.driver, name)(*arguments) == 0, name

    def get(self):
        self.call("cuMemcpyDtoH_v2", self.values.ctypes, self.address, self.size)
        return self.values

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, *, stream, **options):
        assert stream == 1
        capsule = self.values.__dlpack__(**options)
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned") + 32
        ctypes.c_void_p.from_address(tensor).value = self.address.value
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = self.__dlpack_device__()
        return capsule


def reduce_on_the_device(packages):
    sys.path.extend(packages)
    with Communicator.from_env(device=local_rank(), timeout=DEADLINE) as comm:
        values, gathered = DeviceArray(np.arange(3.0) + comm.rank, comm.device), DeviceArray(np.zeros(6), comm.device)
        comm.all_reduce_in_place(values)
        assert_array_equal(values.get(), [1, 3, 5])
        comm.start(lambda group: group.all_gather(values, gathered)).wait()
        assert_array_equal(gathered.get(), [1, 3, 5] * 2)
        refusal = pytest.raises(InvalidArgumentError, match="overlap") if comm.backend == "nccl" else nullcontext()
        with refusal, comm.group() as group:
            group.all_reduce_in_place(values)
            group.all_gather(values, gathered)
        assert_array_equal(gathered.get(), [1, 3, 5] * 2 if comm.backend == "nccl" else [2, 6, 10] * 2)
        with pytest.raises(InvalidArgumentError, match=f"on CUDA device 5, but .* device={comm.device}"):
            comm.all_reduce_in_place(DeviceArray(np.ones(1), 5))
        with Communicator.local(1)[0] as alone, pytest.raises(InvalidArgumentError, match="no device"):
            alone.all_reduce_in_place(values)
        if comm.rank == 0:
            print(comm.backend, "nvidia/nccl/lib" in Path("/proc/self/maps").read_text())


def test_pips_nccl_is_found_on_sys_path_and_carries_device_arrays(fakes):
    assert launched(2, reduce_on_the_device, [fakes], LD_LIBRARY_PATH=fakes) == "nccl True\n"


def test_device_arrays_are_staged_without_nccl(fakes):
    assert launched(2, reduce_on_the_device, [], LD_LIBRARY_PATH=fakes, NCCL_STUB_BACKEND="cpu") == "cpu False\n"


def doctor(packages):
    from nccl_stub.__main__ import main

    sys.path.append(packages)
    sys.argv[1:] = ["doctor"]
    sys.exit(main())


def test_the_command_searches_sys_path_too(fakes):
    assert f"{fakes}/nvidia/nccl/lib/libnccl.so.2" in output_of(program(doctor, fakes), LD_LIBRARY_PATH=fakes)
