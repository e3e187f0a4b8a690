"""What passes between the runner and a worker, whether that is local or on a cluster."""

import os
import pickle
import sys
import traceback

from offramp.errors import OfframpError

# One thread keeps results reproducible: a parallel sum's rounding depends on the thread count.
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)


def execute(call: bytes) -> bytes | Exception:
    """Run a pickled function and its arguments, in a worker. An error is returned, not raised."""
    os.environ.update(ONE_THREAD)
    try:
        function, arguments = pickle.loads(call)
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)
        result = function(*arguments)
    except OfframpError as error:
        return type(error)(str(error))  # only its message is sure to pickle
    except Exception:
        return RuntimeError(f"the job failed in its worker\n{traceback.format_exc()}")
    if not isinstance(result, bytes):
        return TypeError(f"a job returns bytes, not {type(result).__name__}")
    return result
