"""The table of descriptors is grown before any request needs that."""

import pytest

from tests.support import run_python


@pytest.mark.parametrize("limit", [300, 1024])
def test_the_table_of_descriptors_is_grown_ahead_and_none_is_touched(limit):
    program = """
        import os, resource, sys, gpuio
        from tests.support import wait_until

        def has_room():
            return int(open("/proc/self/status").read().partition("FDSize:")[2].split()[0]) >= limit

        limit = int(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        assert not has_room()
        with gpuio.Context():
            wait_until(has_room)
        if not (child := os.fork()):
            assert not has_room()
            with gpuio.Context():
                wait_until(has_room)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        os.dup2(1, limit - 1)
        gpuio._runtime.fd_prealloc._grow_to(limit - 1)
        os.write(limit - 1, b"still open")
    """
    assert run_python(program, limit, PYTHONWARNINGS="ignore") == "still open"
