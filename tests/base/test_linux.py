"""The constants of Linux that Python may lack."""

from tests.support import run_python


def test_it_needs_no_constant_that_a_python_built_on_old_headers_lacks(tmp_path):
    program = """
        import mmap, os, sys
        known = {name: vars(os).pop(name, None) for name in ("O_PATH", "O_TMPFILE")}
        known |= {name: vars(mmap).pop(name, None) for name in ("MADV_FREE", "MADV_HUGEPAGE")}
        import gpuio, gpuio.server
        with gpuio.Context() as ctx:
            print(ctx.write(sys.argv[1], ctx.empty(4 << 20, device="cpu")))
        linux = gpuio._base.linux
        print(all(value in (None, getattr(linux, name)) for name, value in known.items()))
    """
    assert run_python(program, tmp_path / "x").split() == [str(4 << 20), "True"]
