import os
import subprocess
import sys
from pathlib import Path

from programs import script as script

collect_ignore = ["inside"]  # test_gpu.py runs them, in a process on the simulated GPU


def run(*command, env=None):
    clean = {key: value for key, value in os.environ.items() if key != "TESSALLOC_CONF"}
    clean |= {"FLAGS_gpu_allocator_retry_time": "1", **(env or {})}
    clean["PYTHONPATH"] = os.pathsep.join(
        [clean["PYTHONPATH"], str(Path(__file__).parent / "inside")]
    )
    arguments = list(map(str, command))
    return subprocess.run(arguments, env=clean, capture_output=True, text=True, timeout=600)


def launch(*arguments, env=None):
    return run(sys.executable, "-m", "tessalloc", "run", *arguments, env=env)
