import pytest

from regblock.dtypes import DType
from regblock.lang import first, kernel, local, machine, strips, thread_count
from regblock.lang.functions import trace_entry
from regblock.lang.printer import print_functions
from regblock.targets.target import make_target


def trace(body):
    return print_functions([trace_entry("entry", make_target("rvv"), {}, body)])


@kernel
def fill(memory, count, value):
    with strips(count, machine().lanes(memory.dtype)) as i:
        memory[i] = value


def test_a_kernel_is_specialised_on_python_values_only():
    def body():
        for value in (1.0, 1.0, 2.0):
            fill(local(DType.float32, 64), thread_count(), value)

    assert [function.name.split("_")[0] for function in trace(body)] == ["fill", "fill", "entry"]


def captures():
    count = thread_count()
    kernel(lambda: fill(local(DType.float32, 4), count, 0.0))()


def mixes_spans():
    lanes, memory = machine().lanes(DType.float32), local(DType.float32, 64)
    return memory[first(thread_count(), lanes)] + memory[first(thread_count() + 1, lanes)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (captures, "pass it as an argument"),
        (mixes_spans, "different spans"),
        (lambda: bool(thread_count() > 1), "not known until run time"),
        (lambda: local(DType.float32, 1)[0] + thread_count(), "expected a float32"),
    ],
)
def test_mistakes_are_caught_while_tracing(body, message):
    with pytest.raises(TypeError, match=message):
        trace(body)
