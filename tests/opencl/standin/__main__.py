"""Run any tests under the stand-in: python -m tests.opencl.standin MODE [PYTEST ARGUMENTS]."""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.opencl.standin import modes

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("mode", choices=modes.MODES)
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()

with tempfile.TemporaryDirectory() as folder:
    log = Path(folder, "broken rules")
    environment = modes.environment(modes.build(folder), log, options.mode)
    status = subprocess.call([sys.executable, "-m", "pytest", *options.arguments], env=environment)
    broken = Counter(log.read_text().splitlines())
print(f"broken rules: {dict(broken) or 'none'}")
sys.exit(status or bool(broken))
