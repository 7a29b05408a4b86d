"""What `import gpuio` costs."""

from tests.support import run_python


def test_importing_loads_no_cuda_library_and_nothing_that_is_slow_to_import(with_a_gpu):
    program = """
        import re, sys, gpuio
        print(re.findall("libcu|libnv|libuc|hip|fabric|spdk", open("/proc/self/maps").read()))
        print(sys.modules.keys() & {"cupy", "kvikio", "ml_dtypes", "rich", "torch", "tqdm", "ucxx"})
        print(sys.modules.keys() & {"difflib", "gpuio.server", "importlib.metadata"})
        print(sys.modules.keys() & {"gpuio.arrays", "gpuio.pipelines"})
        print("serve" in dir(gpuio), hasattr(gpuio, "Serve"))
        print(*{getattr(gpuio, name).__module__ for name in gpuio.__all__})
    """
    said = run_python(program, **with_a_gpu).split()
    assert said == ["[]", "set()", "set()", "set()", "True", "False", "gpuio"]
