"""What long runs need, for any of the scripts or an edited copy: checkpoints, exact resume and CUDA graphs."""

from .config import stored_flags
from .lifecycle import attach
from .loading import load_agent

__all__ = ["attach", "load_agent", "stored_flags"]
