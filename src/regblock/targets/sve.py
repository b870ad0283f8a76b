"""Arm's Scalable Vector Extension, at any vector length.

Every element sits in a container of 32 or 64 bits, so that all types have the same lanes. Narrower integers are
extended to fill theirs, and float32 takes the low half of a 64-bit one. A 64-bit type in 32-bit lanes is a pair of
registers. Arithmetic can't trap and runs on all lanes; only memory access and `merge` are predicated by the span.
"""

from dataclasses import dataclass
from typing import Any

from regblock.dtypes import DType
from regblock.lang.ir import Lanes, Operand
from regblock.targets.target import Target

# Operation: the intrinsic for floats, signed integers, unsigned integers and masks.
_ARITHMETIC = {
    "add": ("add_x", "add_x", "add_x", None),
    "subtract": ("sub_x", "sub_x", "sub_x", None),
    "multiply": ("mul_x", "mul_x", "mul_x", None),
    "divide": ("div_x", "div_x", "div_x", None),
    "multiply_add": ("mad_x", "mad_x", "mad_x", None),
    "negate": ("neg_x", None, None, None),
    "absolute": ("abs_x", None, None, None),
    "square_root": ("sqrt_x", None, None, None),
    "minimum": ("minnm_x", "min_x", "min_x", None),
    "maximum": ("maxnm_x", "max_x", "max_x", None),
    "less": ("cmplt", "cmplt", "cmplt", None),
    "less_equal": ("cmple", "cmple", "cmple", None),
    "equal": ("cmpeq", "cmpeq", "cmpeq", None),
    "and": (None, "and_x", "and_x", "and_z"),
    "or": (None, "orr_x", "orr_x", "orr_z"),
    "xor": (None, "eor_x", "eor_x", "eor_z"),
    "shift_left": (None, "lsl_x", "lsl_x", None),
    "shift_right": (None, "asr_x", "lsr_x", None),
    "reduce_add": ("addv", "addv", "addv", None),
    "reduce_minimum": ("minnmv", "minv", "minv", None),
    "reduce_maximum": ("maxnmv", "maxv", "maxv", None),
}
_LETTERS = {8: "b", 16: "h", 32: "w", 64: "d"}


def _call(name: str, *arguments: object) -> str:
    return f"sv{name}({', '.join(map(str, arguments))})"


def _suffix(dtype: DType) -> str:
    return f"{dtype.kind.replace('i', 's')}{dtype.bits}"


def _as(dtype: DType, vector: object) -> str:
    return _call(f"reinterpret_{_suffix(dtype)}", vector)


@dataclass(frozen=True)
class SveLanes(Lanes):
    """One lane for each `container` bits of a register."""

    container: int

    @property
    def static_count(self) -> None:
        return None

    @property
    def converts_float16(self) -> bool:
        return True

    def declarations(self) -> str:
        return "#include <arm_sve.h>"

    def _held(self, dtype: DType) -> DType:
        """The element type of the register that holds a `dtype`."""
        return DType.of(dtype.kind, max(dtype.bits, self.container)) if dtype.is_integer else dtype

    def type_name(self, dtype: DType) -> str:
        return f"sv{self._held(dtype).name}{'x2' * (dtype.bits > self.container)}_t"

    @property
    def _all(self) -> str:
        return _call(f"ptrue_b{self.container}")

    @property
    def _count(self) -> str:
        return f"(int64_t){_call(f'cnt{_LETTERS[self.container]}')}"

    def spell(self, operation: str, dtype: DType, operands: list[Operand], active: str | None, detail: Any) -> str:
        if operation == "lane_count":
            return self._count
        if operation == "strip_length":
            return f"({operands[0]} < {self._count} ? {operands[0]} : {self._count})"
        if max([dtype.bits, *(each.dtype.bits for each in operands if each.is_vector)]) > self.container:
            return self._in_halves(operation, dtype, operands, active)
        span = self._all if active is None else _call(f"whilelt_b{self.container}_s64", 0, active)
        if operation.startswith(("load", "store")):
            return self._memory(operation, dtype, operands, active, span)
        vectors = [self._as_vector(operand) for operand in operands]
        match operation:
            case "lane_numbers":
                return _call("index_s64", 0, 1)
            case "splat":
                return vectors[0]
            case "merge":
                return _call("sel", span, *vectors)
            case "select":
                return _call("sel", *vectors)
            case "reinterpret":
                return self._extended(_as(self._held(dtype), vectors[0]), dtype)
            case "convert" if dtype.is_integer and operands[0].dtype.is_integer:
                return self._extended(_as(self._held(dtype), vectors[0]), dtype)
            case "convert":
                return self._extended(_call(f"cvt_{_suffix(self._held(dtype))}_x", self._all, vectors[0]), dtype)
            case "widen_float16":
                return _call("cvt_f32_x", self._all, _as(DType.float16, vectors[0]))
            case "narrow_float16":
                return self._extended(_as(self._held(dtype), _call("cvt_f16_x", self._all, vectors[0])), dtype)
        return self._extended(self._arithmetic(operation, operands[0].dtype, vectors), dtype, operation)

    def _as_vector(self, operand: Operand) -> str:
        if operand.is_vector:
            return operand.text
        suffix = f"b{self.container}" if operand.dtype is DType.bool else _suffix(self._held(operand.dtype))
        return _call(f"dup_{suffix}", operand)

    def _extended(self, vector: str, dtype: DType, operation: str = "") -> str:
        """Wrap an integer to its own width, and extend it through its container again."""
        if not dtype.is_integer or dtype.bits == self.container or operation.startswith("reduce_"):
            return vector
        return _call(f"ext{_LETTERS[dtype.bits]}_x", self._all, vector)

    def _arithmetic(self, operation: str, dtype: DType, vectors: list[str]) -> str:
        if operation == "remainder":
            return _call("mls_x", self._all, *vectors, _call("div_x", self._all, *vectors))
        if operation == "negate" and dtype.is_integer:
            return _call("subr_x", self._all, vectors[0], 0)
        if operation == "equal" and dtype is DType.bool:
            return _call("not_z", self._all, _call("eor_z", self._all, *vectors))
        if operation.startswith("shift"):
            vectors = [vectors[0], _as(DType.of("u", self.container), vectors[1])]
        return _call(str(_ARITHMETIC[operation]["fiub".index(dtype.kind)]), self._all, *vectors)

    def _memory(self, operation: str, dtype: DType, operands: list[Operand], active: str | None, span: str) -> str:
        """Floats move as unsigned integers, which alone have the extending loads and truncating stores."""
        direction, _, form = operation.partition("_")
        stored, (pointer, *position) = (operands[:1], operands[1:]) if direction == "store" else ([], operands)
        if form == "strided":
            indices = self.spell("lane_numbers", DType.int64, [], None, None)
            numbers = [Operand(indices, DType.int64, True), position[0]]
            offsets = Operand(self.spell("multiply", DType.int64, numbers, None, None), DType.int64, True)
            apart = self.spell(f"{direction}_indexed", dtype, [*stored, pointer, offsets], active, None)
            adjacent = self.spell(direction, dtype, [*stored, pointer], active, None)
            return f"({position[0]} == 1 ? {adjacent} : {apart})"  # a stride only known at run time is usually 1
        integer = DType.of("u", dtype.bits) if dtype.is_float else dtype
        held, address = self._held(integer), f"({integer.name}_t *){pointer}"
        width = _LETTERS[dtype.bits] * (dtype.bits < self.container)
        scaling = "offset" if dtype.size == 1 else "index"
        if stored:
            name = f"st1{width}" + f"_scatter_{scaling}" * bool(form)
            return _call(name, span, address, *position, _as(held, stored[0]))
        name = f"ld1{width and _suffix(held)[0] + width}" + f"_gather_s64{scaling}" * bool(form)
        return _as(self._held(dtype), _call(f"{name}_{_suffix(held)}", span, address, *position))

    def _in_halves(self, operation: str, dtype: DType, operands: list[Operand], active: str | None) -> str:
        """The operation on the lower and then the upper lanes, each in 64-bit containers."""
        wide = SveLanes(64)
        lower, upper = ([self._half(operand, half) for operand in operands] for half in (0, 1))
        if operation.startswith("reduce_"):
            both = wide.spell(operation.removeprefix("reduce_"), dtype, lower + upper, None, None)
            return wide.spell(operation, dtype, [Operand(both, dtype, True)], None, None)
        if operation.startswith(("load", "store")) and not operation.endswith("_indexed"):
            place = int(operation.startswith("store"))
            step = operands[-1] if operation.endswith("_strided") else 1
            upper[place] = upper[place]._replace(text=f"({upper[place]} + {wide._count} * {step})")
        low = wide.spell(operation, dtype, lower, active, None)
        high = wide.spell(operation, dtype, upper, active and f"{active} - {wide._count}", None)
        if operation == "lane_numbers":
            high = _call("index_s64", wide._count, 1)
        if operation.startswith("store"):
            return f"({low}, {high})"
        if dtype is DType.bool:
            return _call("uzp1_b32", low, high)
        if dtype.bits == 64:
            return _call("create2", low, high)
        return _call("uzp1", _as(self._held(dtype), low), _as(self._held(dtype), high))

    def _half(self, operand: Operand, half: int) -> Operand:
        if not operand.is_vector:
            return operand
        if operand.dtype.bits == 64:
            return operand._replace(text=_call("get2", operand, half))
        if operand.dtype.is_float:
            return operand._replace(text=_call(f"zip{half + 1}", operand, operand))
        return operand._replace(text=_call("unpkhi" if half else "unpklo", operand))


class Sve(Target):
    """A vector is always one register: sizeless types can't be grouped as RVV's are."""

    base_flags = ("-march=armv8.2-a+sve",)

    def vector(self, dtype: DType, group: int) -> Lanes:
        return SveLanes(max(dtype.bits, 32))
