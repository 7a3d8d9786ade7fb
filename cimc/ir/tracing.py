"""The setting in which torch traces a model, for capture and for ONNX export."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import torch


@contextmanager
def quiet_tracing() -> Iterator[None]:
    """Silence the tracers, whose warnings are about their own insides, and keep attention's projections visible."""
    fast = torch.backends.mha.get_fastpath_enabled()
    silenced = logging.root.manager.disable
    torch.backends.mha.set_fastpath_enabled(False)
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
        logging.disable(silenced)
