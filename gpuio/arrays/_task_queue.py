"""Runs a cache's tasks one at a time on a thread, by their operations' classes and deadlines.

A task is a list of short steps, so that an urgent task waits for one step at most.

An `Errands` pool supplies the thread, but this module orders the tasks, because that pool runs each
class on threads of its own. A cache needs one order across the classes, so that an invalidation
runs before every later lookup, and so that a lower class takes only its share of the cache's time.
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
"""A class gets this many turns for each turn of the classes below it, as it does on a target."""

Step = Callable[[], Any]


class CacheTask(Future[list[Any]], EdfEntry):
    """The future of some steps. Its result is a list of their results."""

    def __init__(self, steps: Sequence[Step]) -> None:
        super().__init__()
        self.steps, self.results = collections.deque(steps), list[Any]()
        self.priority, self.entry = Priority.URGENT, None


class TaskQueue:
    def __init__(self, core: Core) -> None:
        self._core = core
        self.pool = Errands(1)
        """It supplies the thread, and the cache closes it."""
        self._lock = threading.Lock()
        self._first: collections.deque[CacheTask] = collections.deque()
        self._queues = [EdfQueue[CacheTask]() for _ in Priority]
        # These count the turns that each class has had while a lower class was waiting.
        self._turns_taken = [0 for _ in Priority]
        self._is_running = False

    def run_first(self, step: Step) -> CacheTask:
        """Run a step before all that `run_for` has queued. Such steps keep their own order."""
        task = CacheTask([step])
        with self._lock:
            self._first.append(task)
        self._start_thread()
        return task

    def run_for(self, op: Operation, steps: Sequence[Step]) -> CacheTask:
        """Run some steps by the class and the deadline of an operation."""
        task = CacheTask(steps)
        task.priority, task.key, task.arrived = op.priority, (op.deadline, op.id), time.monotonic()
        with self._lock:
            self._queues[task.priority].push(task)
        self._start_thread()
        return task

    def promote(self, task: CacheTask, priority: Priority) -> None:
        if priority >= task.priority:
            return
        with self._lock:
            if task.entry:
                self._queues[task.priority].remove(task)
                self._queues[priority].push(task)
            task.priority = priority

    def _start_thread(self) -> None:
        with self._lock:
            was_running, self._is_running = self._is_running, True
        # While the interpreter exits, a thread that was running never runs again.
        if not was_running or sys.is_finalizing():
            self._core.runtime.run_in_thread(self._work, self.pool)

    def _work(self) -> None:
        while task := self._take_next():
            self._run_step(task)

    def _run_step(self, task: CacheTask) -> None:
        try:
            task.results.append(task.steps.popleft()())
        except BaseException as error:
            task.steps.clear()
            task.set_exception(error)
            return
        if task.steps:
            with self._lock:
                self._queues[task.priority].push(task)
        else:
            task.set_result(task.results)

    def _take_next(self) -> CacheTask | None:
        with self._lock:
            if self._first:
                return self._first.popleft()
            waiting = [priority for priority in Priority if self._queues[priority].waiting]
            if not waiting:
                self._is_running = False
                return None
            queue = self._queues[self._choose_class(waiting)]
            queue.take_turn(task := queue.head(time.monotonic()))
            queue.remove(task)
            return task

    def _choose_class(self, waiting: list[Priority]) -> Priority:
        for priority in waiting[:-1]:
            self._turns_taken[priority] += 1
            if self._turns_taken[priority] <= TURNS_PER_LOWER_TURN:
                return priority
            self._turns_taken[priority] = 0
        return waiting[-1]
