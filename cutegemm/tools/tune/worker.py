"""Runs the search in another process, which a crash or a hang may take with it."""

import os
import signal
from collections.abc import Callable
from multiprocessing import get_context
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import torch

from cutegemm.dispatch.table import Row
from cutegemm.tools import roofline
from cutegemm.tools.tune import search
from cutegemm.tools.tune.candidates import Candidate, Job

START_SECONDS = 300  # to import torch and make a shape's inputs, on a busy machine
SLOWEST_FLOPS = 1e11  # a large shape gets the time that this would take, beside the limit


class UntunableError(RuntimeError):
    """No candidate but the default is to blame."""


class Worker:
    def __init__(self, device: str, min_improvement: float, seconds: float) -> None:
        self.settings, self.seconds = (device, min_improvement), seconds
        self.process: BaseProcess | None = None

    def tune(self, job: Job, record: Callable[[Candidate, str], None]) -> Row:
        """Candidates that fail are recorded and passed over."""
        default, failed = job.candidates[0], set()

        def pass_over(candidate: Candidate, reason: str) -> None:
            failed.add(candidate)
            record(candidate, reason)

        while True:
            left = [candidate for candidate in job.candidates if candidate not in failed]
            row, suspects, reason = self._attempt(job._replace(candidates=left), pass_over)
            if row:
                return row
            self.stop()
            culprits = [candidate for candidate in left[1:] if candidate in suspects]
            if not culprits:
                raise UntunableError(f"{default}: {reason}" if suspects else reason)
            for candidate in culprits:
                pass_over(candidate, reason + " (or one timed beside it did)" * (len(suspects) > 1))

    def stop(self) -> None:
        if self.process:
            self.process.kill()
            self.process.join()
            self.process = None

    def _attempt(
        self, job: Job, pass_over: Callable[[Candidate, str], None]
    ) -> tuple[Row | None, list[Candidate], str]:
        """The row; or else what was running when the process failed, and how it did."""
        if not self.process:
            self.pipe, far_end = get_context("spawn").Pipe()
            arguments = far_end, *self.settings
            self.process = get_context("spawn").Process(target=serve, args=arguments, daemon=True)
            self.process.start()
            far_end.close()
        running: list[Candidate] = []
        seconds = self.seconds + roofline.operations(job.shape) / SLOWEST_FLOPS
        try:
            self.pipe.send(job)
            while self.pipe.poll(seconds if running else START_SECONDS):
                kind, *news = self.pipe.recv()
                if kind == "done":
                    return news[0], [], ""
                if kind == "broke":
                    return None, running if news[1] else [], news[0]
                if kind == "failed":
                    pass_over(*news)
                else:
                    running = news[0]
        except (EOFError, OSError):
            self.process.join(10)
            return None, running, f"it crashed, with exit code {self.process.exitcode}"
        return None, running, "it hung"


class PipeReporter(NamedTuple):
    pipe: Connection

    def running(self, candidates: list[Candidate]) -> None:
        self.pipe.send(("running", candidates))

    def failed(self, candidate: Candidate, reason: str) -> None:
        self.pipe.send(("failed", candidate, reason))


def serve(pipe: Connection, device: str, min_improvement: float) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the process that started this one stops it
    try:
        while True:
            row = search.tune(pipe.recv(), device, min_improvement, PipeReporter(pipe))
            pipe.send(("done", row))
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        blames = not isinstance(error, torch.OutOfMemoryError)
        pipe.send(("broke", search.describe(error), blames))
    os._exit(0)  # tearing down a broken context can hang
