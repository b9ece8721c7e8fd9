"""Compiles the Triton kernels for three generations of GPU, with none present, and prints what came out as JSON."""

import json
import re
from itertools import cycle

import triton
from cases import CASES, STORAGES, weights
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dwindle.kernels.cuda import device as triton_device
from dwindle.kernels.cuda import kernel as cuda
from dwindle.kernels.element import BITS
from dwindle.optim import state

STEP = ["*i64"] * 3 + ["*fp64"] * 5 + ["*i64"]
SQUARES = ["*i64"] * 3 + ["*fp64", "*i64", "*fp64"]


def build(kernel, pointers, constants, arch, read, written):
    signature = dict(zip(kernel.arg_names, pointers + ["constexpr"] * len(constants), strict=True))
    code = triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", arch, 32), cuda.OPTIONS).asm
    widest = max(BITS[dtype] for dtype in read)
    return {
        "kernel": kernel.__name__,
        "arch": arch,
        "cubin_bytes": len(code["cubin"]),
        "moves": re.findall(r"\b(?:ld|st)\.global\S*", code["ptx"]),
        "inexact": re.findall(r"\b(?:fma\.\w+|(?:div|sqrt)\.(?:approx|full)[\w.]*|(?:mul|add|sub))\.f32", code["ptx"]),
        "widest_loads": sum(BITS[dtype] == widest for dtype in read),
        "widest_stores": sum(BITS[dtype] == widest for dtype in written),
    }


def builds():
    normed = set()
    for i, case, stored in zip(range(max(len(CASES), len(STORAGES))), cycle(CASES), cycle(STORAGES)):
        options = {"max_grad_norm": 1.0} if i % 2 else {"cautious_decay": True, "decay": 0.1}
        optimizer = case.build(weights(stored.dtype), **stored.settings, **options)
        group = optimizer.param_groups[0]
        variant = state.spec_of(group["params"][0], optimizer.spec.interpret(group, "")[0], "").variant
        grad, names = variant.grad.dtype, {"case": case.id, "storage": stored.id}
        for arch in (80, 90, 100):
            constants = cuda.step_constants(variant)
            yield names | build(triton_device.step, STEP, constants, arch, [grad, *variant.dtypes], variant.dtypes)
            if (grad, arch) not in normed:
                normed.add((grad, arch))
                yield names | build(triton_device.squares, SQUARES, cuda.squares_constants(variant), arch, [grad], [])


if __name__ == "__main__":
    print(json.dumps(list(builds())))
