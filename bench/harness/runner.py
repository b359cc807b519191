"""Prepares tasks in parallel, then measures them one at a time.

A compiled function lives in its worker between the two steps. When a worker dies, the task that it
was running fails and the others that it held are prepared again elsewhere. A task that runs out of
device memory beside the others gets a second try after they have finished.
"""

import os
import sys
import tempfile
from collections import deque
from multiprocessing.connection import wait
from pathlib import Path

from bench.harness.results import Results
from bench.harness.settings import Settings, Task
from bench.harness.worker import Reply, Worker


def run(tasks: list[Task], process_per_task: bool, settings: Settings, results: Results) -> None:
    # Workers are killed, as an orderly exit takes seconds. The tracker then frees their semaphores,
    # and would say so after the table.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:::multiprocessing.resource_tracker")
    ran_out_of_memory: set[Task] = set()
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as scratch:
        while tasks:
            # Fewer at once, so that a second try has room.
            jobs = min(settings.jobs, 4) if ran_out_of_memory else settings.jobs
            batch = _Batch(settings, results, Path(scratch), ran_out_of_memory)
            try:
                batch.prepare(tasks, jobs, process_per_task)
                batch.measure(tasks)
            finally:
                batch.close()
            tasks = batch.postponed


class _Batch:
    def __init__(
        self, settings: Settings, results: Results, scratch: Path, ran_out_of_memory: set[Task]
    ) -> None:
        self.postponed: list[Task] = []
        self._settings = settings
        self._results = results
        self._scratch = scratch
        self._ran_out_of_memory = ran_out_of_memory
        self._workers: list[Worker] = []
        self._prepared: dict[Task, Worker] = {}

    def prepare(self, tasks: list[Task], jobs: int, process_per_task: bool) -> None:
        self._report(f"preparing {len(tasks)} tasks, {jobs} at once")
        waiting = deque(tasks)
        running: dict[Worker, Task] = {}
        idle: list[Worker] = []
        while waiting or running:
            while waiting and len(running) < jobs:
                worker = idle.pop() if idle else self._start_worker()
                running[worker] = waiting.popleft()
                worker.request("prepare", running[worker])
            ready = wait([worker.connection for worker in running])
            for worker in [worker for worker in running if worker.connection in ready]:
                task = running.pop(worker)
                reply = worker.reply(task)
                self._record(task, reply)
                if reply.fatal:
                    waiting.extendleft(self._retire(worker))
                    continue
                if any("failure" not in figures for figures in reply.figures.values()):
                    self._prepared[task] = worker
                if not process_per_task:
                    idle.append(worker)

    def measure(self, tasks: list[Task]) -> None:
        self._report(f"measuring {len(self._prepared)} tasks")
        # A workload's compilers are measured back to back, so that drift does not favour one.
        for task in sorted(tasks, key=lambda task: task.workload):
            if worker := self._prepared.pop(task, None):
                worker.request("measure", task)
                reply = worker.reply(task)
                self._record(task, reply)
                if reply.fatal:
                    self.postponed += self._retire(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.join()

    def _start_worker(self) -> Worker:
        self._workers.append(Worker(self._settings, self._scratch))
        return self._workers[-1]

    def _retire(self, worker: Worker) -> list[Task]:
        """Returns the prepared tasks that are lost with it."""
        worker.kill()
        worker.join()
        self._workers.remove(worker)
        lost = [task for task, holder in self._prepared.items() if holder is worker]
        for task in lost:
            del self._prepared[task]
        return lost

    def _record(self, task: Task, reply: Reply) -> None:
        if reply.out_of_memory and task not in self._ran_out_of_memory:
            self._ran_out_of_memory.add(task)
            self.postponed.append(task)
            self._report(f"{task.workload}, {task.compiler}: out of memory, will try again")
            return
        for case, figures in reply.figures.items():
            self._results.update(case, task.compiler, figures)
            if "failure" in figures:
                self._report(f"{case}, {task.compiler}: failed")
        self._results.save()

    def _report(self, progress: str) -> None:
        print(f"[{self._results.elapsed_seconds():4.0f} s] {progress}", file=sys.stderr, flush=True)
