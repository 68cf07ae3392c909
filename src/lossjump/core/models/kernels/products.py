"""Matrix products, each by the kernel that suits its shape."""

import torch
from torch import Tensor

from lossjump.core.models.kernels.processor import read_cpuinfo_line

# torch.mm calls MKL, which leaves AVX-512 unused on AMD processors; oneDNN uses it on all.
_USE_ONEDNN = torch.backends.mkldnn.is_available() and (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_IS_INTEL = "GenuineIntel" in read_cpuinfo_line("vendor_id")
_MIN_ONEDNN_MULTIPLICATIONS = 1_000_000  # below this, oneDNN's setup costs more than it saves
# On Intel processors MKL is faster, except for a @ b.T with long rows: a weight gradient.
_MIN_INTEL_ONEDNN_INNER_SIZE = 3000
MAX_THIN_DIMENSION = 4  # a product is thin if one of its three dimensions is at most this


def multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b`, by oneDNN where that is faster: in float32, on an AVX-512 CPU."""
    (row_count, inner_size), column_count = a.shape, b.shape[1]
    if _IS_INTEL and 1 < inner_size < _MIN_INTEL_ONEDNN_INNER_SIZE:
        return torch.mm(a, b)
    is_large = (
        min(row_count, inner_size, column_count) > MAX_THIN_DIMENSION
        and row_count * inner_size * column_count >= _MIN_ONEDNN_MULTIPLICATIONS
    )
    if is_large and _USE_ONEDNN and a.dtype == torch.float32 and a.is_cpu:
        b_transposed = b.T
        # For a noncontiguous operand, oneDNN selects a kernel that is hundreds of times slower.
        if not (b.is_contiguous() or b_transposed.is_contiguous()):
            b_transposed = b.contiguous().T
        return torch.ops.mkldnn._linear_pointwise.default(a, b_transposed, None, "none", [], "")
    return a * b if inner_size == 1 else torch.mm(a, b)
