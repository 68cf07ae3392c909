"""Replaces the training script in the cluster tests, whose GPUs exist only in the scheduler."""

import json
import os
import runpy
import sys
from pathlib import Path

if os.environ.get("SLURM_JOB_GPUS") or os.environ.get("SLURM_STEP_GPUS"):
    index = sys.argv.index("--machine") + 1
    sys.argv[index] = json.dumps(json.loads(sys.argv[index]) | {"device": "cpu"})
runpy.run_path(str(Path(__file__).with_name("original_train.py")), run_name="__main__")
