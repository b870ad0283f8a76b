"""Matrix products."""

from regblock.errors import ModelError
from regblock.frontend.registry import operator
from regblock.graph import build
from regblock.graph.core import Tensor

operator("MatMul")(build.matmul)


@operator("Gemm")
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    if (a.rank, b.rank) != (2, 2):
        raise ModelError(f"the operands must be matrices, not {list(a.shape)} and {list(b.shape)}")
    product = build.matmul(build.transpose(a, (1, 0)) if transA else a, build.transpose(b, (1, 0)) if transB else b)
    result = build.multiply(product, alpha)
    return (
        result
        if c is None or beta == 0
        else build.add(result, build.broadcast_to(build.multiply(c, beta), result.shape))
    )
