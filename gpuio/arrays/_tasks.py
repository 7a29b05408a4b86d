"""Runs a cache's tasks one at a time on a thread, by their requests' classes and deadlines.

A task is a list of short steps, so that an urgent one waits for one step at most.
"""

import collections
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from gpuio._base.edf_queue import EdfEntry, EdfQueue
from gpuio._base.priority import Priority
from gpuio._core import Core, Operation
from gpuio._runtime.thread_pool import Errands

TURNS_PER_LOWER_TURN = 8
"""As on a target, a class gets this many turns for each of the next, which is thus not starved."""

Step = Callable[[], Any]


class Task(Future[list[Any]], EdfEntry):
    """Its result is a list of its steps' results."""

    def __init__(self, steps: Sequence[Step]) -> None:
        super().__init__()
        self.steps, self.results = collections.deque(steps), list[Any]()
        self.priority, self.entry = Priority.URGENT, None


class Tasks:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.thread = Errands(1)
        self._lock = threading.Lock()
        self._first: collections.deque[Task] = collections.deque()
        self._lines = [EdfQueue[Task]() for _ in Priority]
        self._turns_won = [0 for _ in Priority]  # by each class, while a lower one was waiting
        self._is_running = False

    def run_first(self, step: Step) -> Task:
        """Run a step before any other that has not begun, but for earlier ones of this kind."""
        task = Task([step])
        with self._lock:
            self._first.append(task)
        self._start()
        return task

    def run_for(self, op: Operation, steps: Sequence[Step]) -> Task:
        task = Task(steps)
        task.priority, task.key, task.arrived = op.priority, (op.deadline, op.id), time.monotonic()
        with self._lock:
            self._lines[task.priority].push(task)
        self._start()
        return task

    def promote(self, task: Task, priority: Priority) -> None:
        if priority >= task.priority:
            return
        with self._lock:
            if task.entry:
                self._lines[task.priority].remove(task)
                self._lines[priority].push(task)
            task.priority = priority

    def _start(self) -> None:
        with self._lock:
            was_running, self._is_running = self._is_running, True
        if not was_running or sys.is_finalizing():  # by then the thread never runs again
            self._core.runtime.run_in_thread(self._work, self.thread)

    def _work(self) -> None:
        while task := self._take():
            self._run_step(task)

    def _run_step(self, task: Task) -> None:
        try:
            task.results.append(task.steps.popleft()())
        except BaseException as error:
            task.steps.clear()
            task.set_exception(error)
            return
        if task.steps:
            with self._lock:
                self._lines[task.priority].push(task)
        else:
            task.set_result(task.results)

    def _take(self) -> Task | None:
        with self._lock:
            if self._first:
                return self._first.popleft()
            waiting = [priority for priority in Priority if self._lines[priority].waiting]
            if not waiting:
                self._is_running = False
                return None
            line = self._lines[self._whose_turn(waiting)]
            line.take_turn(task := line.head(time.monotonic()))
            line.remove(task)
            return task

    def _whose_turn(self, waiting: list[Priority]) -> Priority:
        for priority in waiting[:-1]:
            self._turns_won[priority] += 1
            if self._turns_won[priority] <= TURNS_PER_LOWER_TURN:
                return priority
            self._turns_won[priority] = 0
        return waiting[-1]
