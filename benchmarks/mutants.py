"""The gates' power on the real model: every mutant must fail, and every honest variant pass."""

import subprocess
import sys

from benchmarks.bench import DENSE, REFEREE

if __name__ == "__main__":
    sys.exit(subprocess.run([REFEREE, "mutants", DENSE]).returncode)
