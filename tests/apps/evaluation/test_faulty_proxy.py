"""The real command through a faulty proxy, killed and resumed. `benchmarks/eval_faults.py` has the full form."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "benchmarks/eval_faults.py"


@pytest.mark.slow
def test_faults_and_kills_change_no_result():
    command = [sys.executable, SCRIPT, "--samples", "1200", "--share", "0.03", "--restart-seconds", "2"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert (report["questions"], report["different"], len(report["faults"])) == (150, 0, 9)
