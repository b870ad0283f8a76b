"""The memory plan. Temporaries whose lives don't overlap share a slot, which grows at run time to what they need."""

from regblock.lower.plan import Buffer, Plan, buffers_of
from regblock.shapes.extents import nominal


def assign_slots(plan: Plan) -> None:
    uses = [[buffer for buffer in buffers_of(action) if buffer.kind == "temporary"] for action in plan.actions]
    last_use = {buffer: position for position, buffers in enumerate(uses) for buffer in buffers}
    sizes: list[int] = []
    free: list[int] = []

    def take_slot(buffer: Buffer) -> int:
        """The free slot nearest in size, and among equals the one freed last, which is likeliest to be in cache."""
        size = max(nominal(buffer.size), 1) * buffer.dtype.size
        if not free:
            sizes.append(size)
            return len(sizes) - 1
        slot = min(reversed(free), key=lambda slot: (sizes[slot] < size, abs(sizes[slot] - size)))
        free.remove(slot)
        sizes[slot] = max(sizes[slot], size)
        return slot

    for position, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer.index < 0:
                buffer.index = take_slot(buffer)
        free += [buffer.index for buffer in buffers if last_use[buffer] == position]
    plan.slots = len(sizes)
