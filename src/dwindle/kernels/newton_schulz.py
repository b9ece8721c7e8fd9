"""Brings the singular values of matrices near 1, by the iteration X ← (a + b·XXᵀ + c·(XXᵀ)²)·X."""

import torch
from torch import Tensor

from dwindle import torch_compat

type Coefficients = tuple[float, float, float]

BETWEEN_RESTARTS = 5  # Iterations on the Gram matrix. Its rounding errors grow a² times in each.
BFLOAT16_GAIN = 2  # How much faster than float32 a CPU with bfloat16 multiplies, at least.


def orthogonalize(x: Tensor, coefficients: Coefficients, steps: int, eps: float) -> Tensor:
    """Of a stack of matrices, which it may overwrite. It computes in the dtype that is quickest on their device."""
    tall = x.shape[1] > x.shape[2]
    x = x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=max(eps, 1e-30)))
    x = x.mT if tall else x
    aspect = x.shape[2] / x.shape[1]
    # The operations of five iterations, over the cube of the shorter side.
    direct, by_gram = 20 * aspect + 10, 4 * aspect + 34
    if x.dtype == torch.float32 and _has_bfloat16(x.device) and not (x.is_cpu and BFLOAT16_GAIN * by_gram < direct):
        x = _directly(x.bfloat16(), coefficients, steps, tall)
    elif by_gram < direct and _float32_is_whole():
        for done in range(0, steps, BETWEEN_RESTARTS):
            x = _by_gram(x, coefficients, min(BETWEEN_RESTARTS, steps - done), tall)
    else:
        x = _directly(x, coefficients, steps, tall)
    return x.mT if tall else x


def _directly(x: Tensor, coefficients: Coefficients, steps: int, tall: bool) -> Tensor:
    a, b, c = coefficients
    for _ in range(steps):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        # Either way, the result lies in memory as x does.
        x = torch.baddbmm(x.mT, x.mT, polynomial.mT, beta=a).mT if tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x


def _by_gram(x: Tensor, coefficients: Coefficients, steps: int, tall: bool) -> Tensor:
    """Each iteration multiplies X by a polynomial in XXᵀ, so those small matrices can be multiplied first."""
    a, b, c = coefficients
    gram, product = x @ x.mT, None
    for left in reversed(range(steps)):
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        product = polynomial if product is None else polynomial @ product
        if left:
            gram = polynomial @ gram @ polynomial
    assert product is not None
    return (x.mT @ product.mT).mT if tall else product @ x


def _float32_is_whole() -> bool:
    """`set_float32_matmul_precision` can make it bfloat16, in which the iteration on the Gram matrix diverges."""
    return torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":
        return torch_compat.cpu_has_bfloat16()
    return device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
