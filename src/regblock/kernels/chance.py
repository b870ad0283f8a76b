"""The source of random keys."""

from regblock.dtypes import DType
from regblock.kernels.operands import Strided
from regblock.lang import kernel, support_value


@kernel
def draw(is_repeatable: bool, destination: Strided) -> None:
    destination[()] = support_value("count_draw" if is_repeatable else "entropy", DType.uint64)
