"""The CUDA tests and the GPU benchmarks, in under ten minutes and with no downloads."""

import subprocess
import sys

COMMANDS = [
    ["pytest", "--quiet", "--numprocesses", "4", "tests/cuda"],
    ["benchmarks.curvature", "--device", "cuda", "--quick"],
    ["benchmarks.hvp", "--device", "cuda"],
    ["benchmarks.hvp", "--device", "cuda", "--top", "1", "--cases", "llama-1b", "--peers"],
    ["benchmarks.averaging", "--device", "cuda"],
]

failed_commands = []
for command in COMMANDS:
    print(f"\n## python -m {' '.join(command)}\n", flush=True)
    if subprocess.run([sys.executable, "-m", *command], check=False).returncode:
        failed_commands.append(" ".join(command))
if failed_commands:
    sys.exit(f"Failed: {'; '.join(failed_commands)}")
