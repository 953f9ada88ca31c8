"""Partitioning a traced step for the CPU, or saying why its recurrence cannot be fused."""

from collections.abc import Mapping

from rondel.backends.cpu.ops import TARGET
from rondel.backends.reference.evaluate import Argument, TorchCall
from rondel.ir.ops import Op
from rondel.ir.partition import Partition, partition
from rondel.ir.values import Depends, Program, Value, order
from rondel.tracing.refusal import Unfusable


def cut(step: Program, origins: Mapping[Value, tuple[str, str]]) -> Partition:
    """Returns the CPU's partition. `origins` has the name and source line of each `Op.TORCH`."""
    for value in order(step.states):
        if value.op is Op.TORCH and value.depends & Depends.STATE:
            (name, line), args = origins[value], value.attributes(TorchCall).args
            dtypes = {str(arg.dtype) for arg in args if isinstance(arg, Argument)}
            if unusual := dtypes - {"torch.float32"}:
                name += f" on {' and '.join(sorted(unusual))}"
            raise Unfusable(
                f"the next state needs {name}, which the loop lacks",
                "apply it to the input or the output alone, or write it with other operations",
                line,
            )
    return partition(step, TARGET)
