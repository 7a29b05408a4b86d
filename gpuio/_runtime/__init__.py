"""What gpuio needs of the Python process: threads, signals, forks and imports.

These modules know nothing of requests or GPUs. They may import `_base`, and nothing else of gpuio.

- runtime.py      `Runtime`: the clock, the threads and the descriptor limit that a context is given
- thread_pool.py  `Errands` and `run_in_thread`, for every call that may block
- gil.py          lets long work on those threads share the GIL with the event loop
- _gil_probe.pyi  the C extension that tells whether a thread is waiting for the GIL
- threads.py      starts gpuio's threads, and parks their event loops at exit
- signals.py      defers Ctrl-C and other signals during critical sections
- finalizers.py   finalizers in which a Ctrl-C is not lost
- collection_guard.py  keeps gpuio's threads from freeing garbage while h5py waits for them
- callbacks.py    calls the application's code, and logs what that raises
- fork.py         `after_fork`, by which everything is reset in a forked child
- worker_exit.py  exit hooks for the workers of multiprocessing
- lazy_import.py  imports that are safe beside other threads and forks
- background_import.py  the same on a thread, while the event loop goes on
- reserved_thread.py  a thread that starts before such an import, so that a save can use it at exit
- std_fds.py      keeps files from taking the descriptors 0 to 2
- fd_prealloc.py  grows the table of descriptors ahead of need
"""
