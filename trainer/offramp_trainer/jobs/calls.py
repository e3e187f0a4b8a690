"""What passes between the runner and a worker, whether that is local or on a cluster."""

import os
import pickle
import sys
import traceback
from typing import NamedTuple

from offramp.errors import OfframpError

# One thread keeps results reproducible: a parallel sum's rounding depends on the thread count.
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)


class Failure(NamedTuple):
    kind: type[Exception]
    message: str


def execute(call: bytes) -> bytes | Failure:
    """Run a pickled function and its arguments, in a worker."""
    os.environ.update(ONE_THREAD)
    try:
        function, arguments = pickle.loads(call)
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)
        result = function(*arguments)
    except OfframpError as error:
        return Failure(type(error), str(error))
    except Exception:
        return Failure(RuntimeError, f"the job failed in its worker\n{traceback.format_exc()}")
    if not isinstance(result, bytes):
        return Failure(TypeError, f"a job returns bytes, not {type(result).__name__}")
    return result
