"""Plans the jobs of a sweep, reads their state, and executes them on this machine or on Slurm."""

import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(REPOSITORY_ROOT))  # for raa_utils, in a clone that is not installed
