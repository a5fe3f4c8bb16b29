"""Run a function on several real processes, joined by gloo on the loopback interface."""

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def launch(function, ranks, *args, seconds=120):
    """Return each rank's `function(rank, ranks, *args)`. It must be a module-level function."""
    # The server imports torch once for all launches, and has no threads to be hurt by a fork.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp"])
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        processes = [
            context.Process(target=_run, args=(function, rank, ranks, args, directory, seconds))
            for rank in range(ranks)
        ]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + seconds
            while any(p.is_alive() for p in processes) and not any(p.exitcode for p in processes):
                assert time.monotonic() < deadline, f"The ranks hung for {seconds} s."
                time.sleep(0.05)
        finally:
            for process in filter(lambda process: process.is_alive(), processes):
                process.kill()
                process.join()
        errors = "\n".join(path.read_text() for path in sorted(directory.glob("*.error")))
        assert not any(p.exitcode for p in processes), errors or "A rank crashed."
        return [torch.load(directory / f"{rank}.pt", weights_only=False) for rank in range(ranks)]


def _run(function, rank, ranks, args, directory, seconds):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    try:
        store = dist.FileStore(str(directory / "store"), ranks)
        timeout = timedelta(seconds=seconds)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)
        torch.save(function(rank, ranks, *args), directory / f"{rank}.pt")
        dist.barrier()
    except BaseException:
        (directory / f"{rank}.error").write_text(f"Rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    # Tearing a process group down can outlast the test.
    os._exit(0)
