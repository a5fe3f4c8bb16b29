"""python -m benchmarks [PART [its options]]. Without a part, a few minutes' worth of them."""

import subprocess
import sys

QUICK = [
    ["curvature", "--models", "small MLP", "wide MLP", "--batches", "1"],
    ["tracking", "--only", "follow", "--models", "small MLP"],
    ["averaging"],
    ["checkpoints"],
]

for part, *options in [sys.argv[1:]] if sys.argv[1:] else QUICK:
    print(f"\n## {part}\n", flush=True)
    # One process per benchmark, so that none inherits another's heap.
    subprocess.run([sys.executable, "-m", f"benchmarks.{part}", *options], check=True)
