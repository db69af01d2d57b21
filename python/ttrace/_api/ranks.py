"""Runs a function on several ranks of this machine."""

import dataclasses
import multiprocessing
import os
import tempfile
import time
from multiprocessing import connection
from pathlib import Path

from ttrace._api.pickled_function import PickledFunction
from ttrace._attach import startup

# Ranks are forked from a fresh process that has imported these and done nothing else. Forking the
# caller, which may have threads or a CUDA context, would not be safe.
_SLOW_IMPORTS = ["torch", "torch._dynamo", "ttrace._session.block", "pytest"]


@dataclasses.dataclass(frozen=True)
class Launch:
    """How to run one function, any number of times."""

    function: PickledFunction
    backend: str
    timeout: float
    log: Path

    def run(self, ranks: int, trace_folder: str) -> bool:
        """Says whether every rank succeeded. None outlives the call."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_SLOW_IMPORTS)
        self.log.write_text("")
        with tempfile.TemporaryDirectory() as folder:
            shared = {"GLOO_SOCKET_IFNAME": "lo", **os.environ, "TTRACE_DIR": trace_folder}
            processes = [
                context.Process(target=self._run_rank, args=(rank, ranks, shared, folder))
                for rank in range(ranks)
            ]
            try:
                for process in processes:
                    process.start()
                failure = self._first_failure(processes)
            finally:
                for process in processes:
                    if process.is_alive():
                        process.kill()
                        process.join()
        if failure:
            with self.log.open("a") as log:
                print(failure, file=log)
        return not failure

    def _first_failure(self, processes: "list[multiprocessing.context.ForkServerProcess]") -> str:
        deadline = time.monotonic() + self.timeout
        running = {process.sentinel: rank for rank, process in enumerate(processes)}
        while running:
            ended = connection.wait(list(running), max(deadline - time.monotonic(), 0))
            if not ended:
                return f"rank {min(running.values())} did not end within {self.timeout:g} s"
            for sentinel in [sentinel for sentinel in running if sentinel in ended]:
                rank = running.pop(sentinel)
                processes[rank].join()
                if status := processes[rank].exitcode:
                    return f"rank {rank} ended with status {status}"
        return ""

    def _run_rank(self, rank: int, ranks: int, environment: dict[str, str], folder: str) -> None:
        import torch
        import torch.distributed as dist

        with self.log.open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        os.environ.clear()
        os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1")))
        startup.start()
        function = self.function.load()
        if "nccl" in self.backend:
            torch.cuda.set_device(rank)
        store = f"file://{folder}/store"
        dist.init_process_group(self.backend, store, rank=rank, world_size=ranks)
        function()
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
