"""Runs a Python program on the simulated GPU, in its computing mode. A violation fails it."""

import argparse
import os
import subprocess
import sys
import tempfile

import simgpu


def main() -> int:
    parser = argparse.ArgumentParser("python -m simgpu", description=__doc__)
    parser.add_argument("--mib", type=int, help="capacity of each device")
    parser.add_argument("--devices", type=int, help="number of devices")
    parser.add_argument("--lag", type=int, metavar="SEED", help="of the streams' schedule")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="as for python")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="and its arguments")
    options = vars(parser.parse_args())
    module, script = options.pop("module"), options.pop("script")
    if not module and not script:
        parser.error("name a script, or a module with -m")
    settings = {name: value for name, value in options.items() if value is not None}
    for name, value in settings.items():
        if value < (least := 0 if name == "lag" else 1):
            parser.error(f"--{name} must be at least {least}")

    with tempfile.NamedTemporaryFile("r") as log:
        variables = simgpu.environment(computing=1, **settings) | {"SIMGPU_VIOLATIONS": log.name}
        command = [sys.executable, *(["-m", *module] if module else []), *script]
        status = subprocess.run(command, env=os.environ | variables).returncode
        if first := log.readline():
            print(f"simgpu: the first violation was: {first}", end="", file=sys.stderr)
    return 128 - status if status < 0 else status or int(bool(first))


sys.exit(main())
