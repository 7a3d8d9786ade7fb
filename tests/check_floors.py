"""Install the oldest versions that pyproject.toml allows, and run tests with them: a short set, or those named.

torch, the test tools and the optional packages stay those of this environment.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Between them, these use every dependency.
SHORT_SET = [
    "tests/test_cli.py::test_quick_commands_import_no_torch",
    "tests/test_cli.py::test_engines_agree_in_eval_and_run",
    "tests/test_digital_export.py::test_a_default_session_loads_the_file_and_agrees[8-2-26]",
    "tests/test_report.py::test_the_page_is_whole_offline_and_names_stay_text",
    "tests/test_writers_and_lineage.py::test_resuming_a_finished_run_gives_its_weights_and_writes_nothing",
]

requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
floors = [line.replace(">=", "==") for line in requirements if not line.startswith("torch>=")]
with tempfile.TemporaryDirectory() as site:
    install = ["pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts", "--only-binary", ":all:"]
    subprocess.run([sys.executable, "-m", *install, "--target", site, *floors], check=True)
    print(*floors, flush=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([site, str(ROOT)]), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-m", "pytest", *(sys.argv[1:] or SHORT_SET)], cwd=ROOT, env=environment)
sys.exit(done.returncode)
