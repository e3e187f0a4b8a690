"""Runs a model with ONNX Runtime reading and writing buffers that are bound once."""

import functools
from collections.abc import Callable
from typing import Any

from offramp_controller.arrays import Array


def bound_run(
    session: Any, inputs: dict[str, Array], outputs: dict[str, Array]
) -> Callable[[], None]:
    """A call that runs the model from `inputs` into `outputs`, which must outlive it."""
    if session.get_providers()[0] != "CPUExecutionProvider":
        # A binding would copy the inputs to the device only once.
        def run_on_device() -> None:
            results = session.run(list(outputs), inputs)
            for array, result in zip(outputs.values(), results, strict=True):
                array[...] = result

        return run_on_device
    binding = session.io_binding()
    for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, array in arrays.items():
            bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
    import onnxruntime

    options = onnxruntime.RunOptions()  # else each run makes its own
    try:
        # The public method only forwards to this, after checks that add a tenth to a small model.
        return functools.partial(session._sess.run_with_iobinding, binding._iobinding, options)
    except AttributeError:
        return functools.partial(session.run_with_iobinding, binding, options)
