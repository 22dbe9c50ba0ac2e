"""The emulator's own strictness, and a sample of the GPU tests. EMULATE_GPU=1 runs them all."""

import os

import pytest

from support import ROOT, emulated, run_python, write

pytestmark = pytest.mark.skipif("EMULATE_GPU" in os.environ, reason="this is the emulated run")

SAMPLES = [
    (
        "H100",
        "backend/test_kernel_choice",
        "gpu-tf32 and (largest or indices) or gpu and workgroups and 1-8",
    ),
    ("H100", "runtime/test_state_machine", "gpu"),
    ("H100", "runtime/test_habits", "gpu and second_size"),
    ("H100", "training/test_recovery", "gpu and divergence and 1-False"),
    (
        "T4",
        "layers/test_products",
        "gpu-fp32 and on and random_shape and (Convolution-3 or Convolution-9)",
    ),
]


@pytest.mark.parametrize(("card", "name", "chosen"), SAMPLES)
def test_sample(card, name, chosen):
    arguments = [ROOT / f"tests/{name}.py", "-k", chosen, "-p", "no:cacheprovider"]
    result = run_python("-m", "pytest", *arguments, EMULATE_GPU=card, CAFFE_CHECK="off")
    assert result.returncode == 0, result.stdout


def test_the_self_check_passes():
    result = emulated("exit(main(['check']))")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.startswith("Emulated H100")


def run_kernel(body, prepare=""):
    """Puts `body` in the place of a kernel that has 4 blocks, x as p0 and y as p1."""
    write("net.prototxt", """
        layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 1024 } } }
        layer { name: "y" type: "TanH" bottom: "x" top: "y" }""")  # fmt: skip
    code = f"""
import caffe, re
built = emulator.Compiler._cached
def replaced(self, source):
    return built(self, re.sub(r"  if .block < 4. return.*TanH.*", lambda _: {body!r} + "}}", source, flags=re.S) if "TanH" in source else source)
emulator.Compiler._cached = replaced
{prepare}
caffe.set_mode_gpu()
print(caffe.Net("net.prototxt", caffe.TEST).forward()["y"][:4].tolist())
"""
    result = emulated(code)
    return result.stdout or result.stderr.splitlines()[-1]


@pytest.mark.parametrize(("body", "expected"), [
    ("*(float4*)p1 = *(float4*)(p0 + 16);", "[0.0, 0.0, 0.0, 0.0]"),
    ("*(float4*)p1 = *(float4*)(p0 + 4);", "misaligned address"),
    ("caffe::cuda::shared_memory<float>()[threadIdx.x] = 1;", "illegal memory access"),
    ("*(float*)p1 = *caffe::cuda::shared_memory<float>();", "[nan, 0.0, 0.0, 0.0]"),
    ("if (threadIdx.x % 2) __syncthreads(); else __shfl_sync(~0u, 1.f, 0);", "wait for each other"),
])  # fmt: skip
def test_it_is_as_strict_as_a_gpu(body, expected):
    assert expected in run_kernel(body)


def test_blocks_run_out_of_order():
    body = "if (threadIdx.x == 0) ((float*)p1)[int(((float*)p1)[9]++)] = block;"
    order = eval(run_kernel(body))
    assert sorted(order) == [0, 1, 2, 3] != order


def test_the_driver_poisons_memory_and_wants_shared_memory_asked_for():
    code = """
import ctypes as c
cuda, kept = c.CDLL("libcuda.so.1"), [c.c_void_p() for _ in range(6)]
context, memory, module, function, graph, node = kept
cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0), cuda.cuCtxSetCurrent(context)
cuda.cuMemAlloc_v2(c.byref(memory), 4)
print(c.c_float.from_address(memory.value).value)
cuda.cuModuleLoadData(c.byref(module), emulator.Compiler(90)._cached("void stage() {}"))
cuda.cuModuleGetFunction(c.byref(function), module, b"stage"), cuda.cuGraphCreate(c.byref(graph), 0)
import struct
launch = struct.pack("P7I4P", function.value, 1, 1, 1, 256, 1, 1, 50 << 10, 0, 0, 0, 0)
for asked in (228 << 10, 49 << 10, 50 << 10):
    print(cuda.cuFuncSetAttribute(function, 8, asked), cuda.cuGraphAddKernelNode_v2(c.byref(node), graph, None, c.c_size_t(0), launch))
"""
    assert emulated(code).stdout.splitlines() == ["nan", "1 1", "0 1", "0 0"]
