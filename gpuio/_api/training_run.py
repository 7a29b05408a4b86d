"""`Checkpoints`: the calls on the numbered checkpoints of one training run.

The results are annotated for an async context. `blocking` has the types for a blocking one.
"""

# `launch` returns a request or a result, as the context's kind decides, so its type is Any.
# mypy: warn-return-any=False

import operator
from collections.abc import Iterable, Mapping
from typing import Any, Literal, SupportsIndex

from gpuio import checkpoints
from gpuio._api.keywords import request_keywords
from gpuio._base.priority import Priority
from gpuio._base.source import SourceLike
from gpuio._core import ContextRef, Core, Progress, Request
from gpuio._runtime.signals import defers_signals
from gpuio.checkpoints import Loading, RunFolder, Saving, checked_step


class Checkpoints:
    """The checkpoints of one training run, as `Context.checkpoints` gives them.

    Each *step* is one safetensors file, with a checksum for each tensor. It appears only once it is
    whole, so a process may be killed at any moment. One context at a time should save to a run,
    while any number may load from it. There is nothing to close.

    Example:
        ```python
        run = ctx.checkpoints("run-7", keep=3)
        state = {"weight": np.zeros(4), "step": 0}
        if await run.latest() is not None:
            await run.load(into=state)  # The program has been restarted.
        ```
    """

    def __init__(self, context: ContextRef, folder: SourceLike, keep: int | None) -> None:
        self._context = context
        self._source, _ = context.core.resolve(folder)
        if keep is not None and (isinstance(keep, bool) or not hasattr(keep, "__index__")):
            raise TypeError(f"{self._source.text}: keep is an integer or None, not {keep!r}")
        self._keep = None if keep is None else operator.index(keep)
        if self._keep is not None and self._keep < 1:
            raise ValueError(f"{self._source.text}: keep is at least 1, or None to keep every step")

    def __repr__(self) -> str:
        return f"<gpuio.Checkpoints {self._source.text!r} keep={self._keep}>"

    @defers_signals
    def save(
        self,
        step: SupportsIndex,
        state: Any,
        *,
        metadata: Mapping[str, str] | None = None,
        capture: bool = True,
        progress: Progress = None,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Saving:
        """Save a step as `Context.save` would. Once it is durable, remove the steps beyond `keep`.

        Saves may overlap, and finish in any order. A step counts only once it is durable, so the
        folder needs room for `keep` steps and for those that are being written. A failure or a
        cancel removes nothing. If an old step cannot be removed, that is only logged, and the next
        save tries again. A step that this context is loading stays until a later save.

        A step below the run's highest is refused, because the run would never resume from it. To
        go on from an earlier step, call `roll_back` first.

        Args:
            step: Its number, from 0 up. The latest step may be saved again, and is then replaced
                atomically.
            state: A dict or list of arrays, which may be nested and hold plain values too.
            metadata, capture, progress: As for `Context.save`.
            priority, timeout, deadline, after, user_data, wait: As for `Context.read`.

        Returns:
            A `Saving`, whose `captured` is done once the tensors may change. Its result is the
            file's size.

        Raises:
            FileExistsError: The run has a higher step. Or a safetensors file that no run has
                written has this step's name.
            RuntimeError: A tensor has changed while it was written straight from the state. For
                the other errors, see `Context.save`.

        Example:
            ```python
            run = ctx.checkpoints("run-7")
            saving = run.save(100, {"weight": np.ones(4), "step": 100})
            await saving.captured  # Training may go on.
            await saving
            ```
        """
        return checkpoints.launch_step_save(
            self._dispatcher,
            self._folder(),
            checked_step(step),
            state,
            keep=self._keep,
            metadata=metadata,
            capture=capture,
            progress=progress,
            options=request_keywords(
                priority, timeout, deadline, user_data, wait=wait, after=after
            ),
        )

    @defers_signals
    def load(
        self,
        step: SupportsIndex | None = None,
        *,
        names: Iterable[str] | None = None,
        slices: Any = None,
        into: Any = None,
        strict: bool = True,
        cast: bool = False,
        verify: bool = True,
        framework: Literal["cupy", "numpy", "torch", "jax"] | None = None,
        device: object = None,
        progress: Progress = None,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        after: object = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Loading:
        """Load a step as `Context.load` would. Each tensor is verified before it is ready.

        No save of this context removes the step meanwhile. If another process does, the load of a
        local file goes on. In object storage it fails, unless it is still choosing the latest step.

        Args:
            step: Its number. The default is the one that `latest` gives.
            names, slices, into, strict, cast, verify, framework, device, progress: As for
                `Context.load`.
            priority, timeout, deadline, after, user_data, wait: As for `Context.read`.

        Returns:
            A `Loading`, whose result is the state that was saved, or `into`.

        Raises:
            FileNotFoundError: There is no such step, or the run has none.
            FormatError: A tensor or the header does not match its checksum. No earlier step is
                tried: to go back, `remove` this one and load again. For the other errors, see
                `Context.load`.

        Example:
            ```python
            run = ctx.checkpoints("run-7")
            await run.save(100, {"weight": np.ones(4), "step": 100})
            state = await run.load()
            assert state["step"] == 100
            ```
        """
        folder, number = self._folder(), None if step is None else checked_step(step)
        return checkpoints.launch_load(
            self._dispatcher,
            folder.source if number is None else folder.file_of(number),
            names=names,
            slices=slices,
            into=into,
            strict=strict,
            cast=cast,
            verify=verify,
            framework=framework,
            device=device,
            progress=progress,
            options=request_keywords(
                priority, timeout, deadline, user_data, wait=wait, after=after
            ),
            run=(folder, number),
        )

    @defers_signals
    def latest(
        self,
        *,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[int | None]:
        """Find the highest whole step. This does not wait for saves that are under way.

        A step is whole if its header matches its checksum, and its file has the full length. Any
        other is skipped, with a warning in the log. Only a load verifies the tensors.

        Args:
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for the step, or for None if there is none, or no folder. Step 0 is a step.

        Raises:
            OSError: The folder or a step cannot be read. For the other errors, see `Context.read`.
        """
        options = request_keywords(priority, timeout, deadline, user_data, wait=wait)
        return checkpoints.launch_latest(self._dispatcher, self._folder(), options)

    @defers_signals
    def steps(
        self,
        *,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[list[int]]:
        """List the whole steps, as `latest` judges them.

        Args:
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for the steps, lowest first.

        Raises:
            OSError: The folder or a step cannot be read. For the other errors, see `Context.read`.
        """
        options = request_keywords(priority, timeout, deadline, user_data, wait=wait)
        return checkpoints.launch_steps(self._dispatcher, self._folder(), options)

    @defers_signals
    def remove(
        self,
        step: SupportsIndex,
        *,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[None]:
        """Remove a step, such as one that is damaged.

        It first waits for this context's earlier saves and loads of that step. A removal that has
        begun cannot be stopped, so it may have happened despite a cancel.

        Args:
            step: Its number.
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for None.

        Raises:
            FileNotFoundError: There is no such step.
            FormatError: No run has written the file. For the other errors, see `Context.read`.
        """
        options = request_keywords(priority, timeout, deadline, user_data, wait=wait)
        core, number = self._dispatcher, checked_step(step)
        return checkpoints.launch_step_removal(core, self._folder(), number, options)

    @defers_signals
    def roll_back(
        self,
        step: SupportsIndex,
        *,
        priority: Priority | str = Priority.NORMAL,
        timeout: float | None = None,
        deadline: float | None = None,
        user_data: object = None,
        wait: bool = True,
    ) -> Request[None]:
        """Make an earlier step the latest, by removing every step above it.

        It first waits for this context's earlier saves, and for its loads of those steps. Later
        saves wait for it. The highest step is removed last, so after a failure or a cancel the
        latest step is either the one from before, or this one.

        Args:
            step: The step to go on from. Load it first, since only a load verifies its tensors.
            priority, timeout, deadline, user_data, wait: As for `Context.read`.

        Returns:
            A request for None.

        Raises:
            FileNotFoundError: The run has no such whole step. Nothing is then removed. For the
                other errors, see `Context.read`.

        Example:
            ```python
            run, state = ctx.checkpoints("run-7"), {"weight": np.ones(4)}
            await run.save(400, state)
            await run.save(500, state)

            await run.load(400, into=state)
            await run.roll_back(400)
            assert await run.latest() == 400
            ```
        """
        options = request_keywords(priority, timeout, deadline, user_data, wait=wait)
        core, number = self._dispatcher, checked_step(step)
        return checkpoints.launch_rollback(core, self._folder(), number, options)

    def source(self, step: SupportsIndex) -> str:
        """Return the path or URI that a step has, or would have. This is no request.

        Args:
            step: Its number.

        Returns:
            The name of a safetensors file, which `Context.load` and `Context.inspect` take.
        """
        file = self._folder().file_of(checked_step(step))
        return file.full_text if file.is_uri else file.path

    @property
    def _dispatcher(self) -> Core:
        return self._context.core

    def _folder(self) -> RunFolder:
        """The folder is resolved for each call, because a forked child has other transports."""
        return RunFolder.of(self._dispatcher, self._source)
