"""What nvcc made of the kernels, read from the installed library."""

import functools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mbaops import native

HALF, FLOAT = "(__half|__nv_bfloat16)", "(float|__half|__nv_bfloat16)"
COPY_128, LOAD_128, STORE_128 = r"LDGSTS\.E\.BYPASS\S*\.128", r"LDG\.E\.128", r"STG\.E\.128"
MMA_HALF, MMA_TF32 = r"HMMA\.16816\.F32", r"HMMA\.1688\.F32\.TF32"

#: Patterns of kernels, and of the instructions that each of them has on sm_80 and later.
EXPECTED = {
    "depthwise_nchw_kernel": [COPY_128, r"LDS\.128", STORE_128],
    f"depthwise_nhwc_kernel<{FLOAT}, 3, false": [COPY_128, r"LDS\.128", STORE_128],
    "depthwise_nhwc_kernel<float, 3, true": [COPY_128, r"LDS\.128", STORE_128],
    f"depthwise_nhwc_kernel<{HALF}, 3, true": [COPY_128, r"LDS\.64", r"STG\.E\.64"],
    "depthwise_stride2_(backward_)?kernel<float, 3, 4": [LOAD_128, STORE_128],
    "carafe_forward_kernel<float": [COPY_128, r"LDS\.128", STORE_128],
    f"carafe_forward_kernel<{HALF}": [r"LDGSTS\S*\.64", r"LDS\.64", r"STG\.E\.64"],
    "carafe_backward_kernel<float": [COPY_128, STORE_128],
    f"carafe_backward_kernel<{HALF}": [r"LDGSTS\S*\.64", r"STG\.E\.64"],
    "sum_cells_kernel": [LOAD_128],
    "(pyramid_avg_pool_backward|resize_concat)_kernel": [LOAD_128, STORE_128],
    "norm_act_(forward|backward)_kernel": [LOAD_128, STORE_128],
    "omrb_kernel": [LOAD_128],
    r"omrb_kernel<.*Pass\)[^1]": [STORE_128],  # pass 1 writes only sums
    "mrb_hidden_(forward|backward)_kernel": [COPY_128],
    f"::mrb_kernel<{HALF}": [COPY_128, LOAD_128, r"LDSM\.16\.M88\.4", MMA_HALF, STORE_128],
    f"esp_pyramid_kernel<{HALF}, true": [LOAD_128, MMA_HALF, STORE_128],
    "esp_pyramid_kernel<float, true": [LOAD_128, MMA_TF32, STORE_128],
    f"esp_pyramid_taps_kernel<{HALF}, true": [MMA_HALF],
    "esp_pyramid_taps_kernel<float, true": [MMA_TF32],
    f"(narrow_conv|narrow_weight|esp_reduce)_kernel<{HALF}": [r"LDG\.E\.64", MMA_HALF],
    "(narrow_conv|narrow_weight|esp_reduce)_kernel<float": [LOAD_128, MMA_TF32],
    "depthwise_stride2_vector_kernel": [LOAD_128, r"STG\.E\.64"],
    "depthwise_stride2_vector_backward_kernel": [LOAD_128, STORE_128],
    "upsample_patch_(argmax|loss)_kernel": [LOAD_128, r"LDS\.128"],
    r"(global_pools_\w+_gradient|levels_(pool|filter|input_gradient))_kernel<(float, 4|__\w+, 8)": [
        LOAD_128,
        STORE_128,
    ],
    r"global_pools_kernel<(float, 4|__\w+, 8)": [LOAD_128],
    "::layer_norm_kernel": [LOAD_128, STORE_128],
    "cap_concat_kernel": [LOAD_128, STORE_128],
    f"upsample_(loss|gradient)_kernel<{FLOAT}": [r"MUFU\.EX2"],
}

#: Patterns of kernels, the multiply-adds that they do without a branch, and the most instructions
#: that this stretch of code may have in all.
DENSE = {
    "depthwise_nchw_kernel<float, 3, false, 1>": (63, 220),
    "carafe_backward_kernel<float, 5, true>": (400, 620),
    "carafe_backward_kernel<float, 5, false>": (400, 490),
}


def cuobjdump(*options):
    folders = [folder for entry in sys.path for folder in Path(entry).glob("nvidia/*/bin")]
    search = ":".join([*map(str, folders), "/usr/local/cuda/bin"])
    tool = shutil.which("cuobjdump") or shutil.which("cuobjdump", path=search)
    if not native.library_path("cuda").exists() or not tool:
        pytest.skip("needs the CUDA build, and cuobjdump from the dev extra")
    environment = {"PATH": f"{Path(tool).parent}:{search}"}  # where it looks for nvdisasm
    command = [tool, *options, native.library_path("cuda")]
    text = subprocess.check_output(command, env=environment, text=True)
    return subprocess.check_output(["c++filt"], input=text, text=True)


@functools.cache
def resources():
    """(architecture, kernel, usage) for each kernel of each architecture that was built."""
    parts = re.split(r"arch = sm_(\d+)", cuobjdump("--dump-resource-usage"))[1:]
    return [
        (int(architecture), name, {key: int(n) for key, n in re.findall(r"(\w+):(\d+)", usage)})
        for architecture, text in zip(parts[::2], parts[1::2], strict=True)
        for name, usage in re.findall(r"Function (.*):\n(.*)", text)
    ]


@functools.cache
def disassembly():
    """The code of each kernel, for sm_90 if that was built and else for the newest that was."""
    built = {architecture for architecture, *_ in resources()}
    architecture = 90 if 90 in built else max(built)
    if architecture < 80:
        pytest.skip("only sm_75 was built")
    functions = cuobjdump("--dump-sass", f"-arch=sm_{architecture}").split("Function : ")[1:]
    return dict(function.split("\n", 1) for function in functions)


def test_every_architecture_named_has_every_kernel():
    built = {}
    for architecture, name, _ in resources():
        built.setdefault(architecture, set()).add(name)
    named = re.findall(r"sm_(\d+)", native.describe()["cuda architectures"])
    assert set(built) == set(map(int, named))
    assert len({frozenset(names) for names in built.values()}) == 1


def test_no_spills_or_local_arrays():
    assert not [
        f"sm_{architecture} {name}: {usage}"
        for architecture, name, usage in resources()
        if usage["STACK"] or usage["LOCAL"]
    ]


def code_of(kernels):
    """The name and the code of each kernel that matches a pattern."""
    found = [(name, code) for name, code in disassembly().items() if re.search(kernels, name)]
    assert found
    return found


@pytest.mark.parametrize("kernels", EXPECTED)
def test_instructions(kernels):
    for name, code in code_of(kernels):
        assert [p for p in EXPECTED[kernels] if not re.search(p, code)] == [], name


@pytest.mark.parametrize("kernels", DENSE)
def test_the_products_are_not_diluted(kernels):
    products, most = DENSE[kernels]
    for name, code in code_of(kernels):
        runs = re.split(r"\b(?:BRA|BRX|BSYNC|BAR)\b.*;", code)
        densest = max(runs, key=lambda run: run.count(" FFMA "))
        assert densest.count(" FFMA ") >= products and densest.count(";") <= most, name


def test_depthwise_loads_its_weights_before_the_barrier():
    """Otherwise a block would wait for memory twice."""
    for name, code in code_of("depthwise_nchw_kernel"):
        assert " LDG." not in code.split("BAR.SYNC", 1)[1], name


def test_every_access_names_its_address_space():
    """A generic access is slower, and means that the compiler lost track of a pointer."""
    for name, code in disassembly().items():
        assert not re.search(r" (LD|ST)\.E", code), name


def test_no_atomics():
    for name, code in disassembly().items():
        assert not re.search(r"\b(ATOM[GS]?|REDG?)\.", code), name
