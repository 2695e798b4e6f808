"""What the wheel holds, and what importing it does."""

import ctypes
import importlib.metadata
import os
import sys
import zipfile
from pathlib import Path

import nccl_stub
from support import ROOT, output_of, started

SCRIPT = str(Path(sys.executable).with_name("nccl-stub"))

IMPORT = """
import os, sys
def held(): return os.listdir("/proc/self/task"), os.listdir("/proc/self/fd")
before, modules = held(), set(sys.modules)
import nccl_stub
assert held() == before
assert not [name for name in ("libcuda", "libnccl", "libnvidia") if name in open("/proc/self/maps").read()]
print([name for name in set(sys.modules) - modules if not name.startswith(("nccl_stub", "__future__"))])
"""


def test_it_is_a_small_typed_manylinux_wheel():
    wheel = Path(os.environ["NCCL_STUB_TEST_WHEEL"])
    assert "-cp311-abi3-manylinux" in wheel.name
    # An unoptimised wheel is up to twice as large as the one that users get.
    assert wheel.stat().st_size < (10_000_000 if os.environ.get("PROFILE") == "dev" else 5_000_000)
    names = zipfile.ZipFile(wheel).namelist()
    assert {"nccl_stub/py.typed", "nccl_stub/_native.pyi", "nccl_stub/lib/libnccl.so.2"} <= set(names)
    assert not Path(nccl_stub.__file__).is_relative_to(ROOT / "python"), "the tests must use the installed wheel"


def test_it_requires_nothing_and_extras_name_nccl():
    requirements = importlib.metadata.requires("nccl-stub")
    assert all("extra ==" in requirement for requirement in requirements)
    assert sum(requirement.startswith("nvidia-nccl-cu") for requirement in requirements) == 2


def test_importing_opens_no_gpu_library_thread_socket_or_other_module():
    assert output_of([sys.executable, "-c", IMPORT]) == "[]\n"


def test_only_the_drop_in_exports_nccl_and_it_reduces():
    assert not hasattr(ctypes.CDLL(nccl_stub._native.__file__), "ncclAllReduce")
    nccl, comm = ctypes.CDLL(nccl_stub.dropin_path()), ctypes.c_void_p()

    class Id(ctypes.Structure):
        _fields_ = [("bytes", ctypes.c_byte * 128)]

    unique_id, sent, received = Id(), ctypes.c_int32(42), ctypes.c_int32()
    assert nccl.ncclGetUniqueId(ctypes.byref(unique_id)) == 0
    assert nccl.ncclCommInitRank(ctypes.byref(comm), 1, unique_id, 0) == 0
    assert nccl.ncclAllReduce(ctypes.byref(sent), ctypes.byref(received), ctypes.c_size_t(1), 2, 0, comm, None) == 0
    assert (nccl.ncclCommDestroy(comm), received.value) == (0, 42)


def test_a_cpp_program_builds_against_the_wheel_with_cmake_and_with_pkg_config(tmp_path):
    folder = Path(nccl_stub.dropin_path()).parent
    example = ROOT / "stubs/libnccl/example"
    output_of(["cmake", "-S", str(example), "-B", str(tmp_path), f"-DCMAKE_PREFIX_PATH={folder}"])
    output_of(["cmake", "--build", str(tmp_path)])
    flags = output_of(["pkg-config", "--cflags", "--libs", str(folder / "nccl-stub.pc")]).split()
    output_of(["c++", "-o", str(tmp_path / "plain"), str(example / "best_split.cpp"), *flags])
    for program in ["best_split", "plain"]:
        output = output_of([SCRIPT, "run", "-n", "3", "--", str(tmp_path / program)])
        assert output.startswith("3 ranks") and output.endswith("split feature 4 at bin 2\n")


PRELOADED = """
import ctypes
comm, count = ctypes.c_void_p(), ctypes.c_int()
assert ctypes.CDLL(None).ncclCommInitAll(ctypes.byref(comm), 1, None) == 0
# cudarc opens only this name, and must get the same library.
assert ctypes.CDLL("libnccl.so").ncclCommCount(comm, ctypes.byref(count)) == 0
print(count.value)
"""


def test_run_preloads_the_wheels_library_under_both_names():
    assert output_of([SCRIPT, "run", "-n", "1", "--preload", "--", sys.executable, "-c", PRELOADED]) == "1\n"


def test_the_command_is_installed_and_keeps_the_exit_status():
    assert output_of([SCRIPT, "--version"]).split() == ["nccl-stub", nccl_stub.__version__]
    with started([SCRIPT, "run", "-n", "1", "--", "sh", "-c", "exit 7"]) as child:
        assert child.wait() == 7
