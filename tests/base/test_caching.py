from tests.support import run_python


def test_a_child_that_is_forked_while_a_value_is_computed_can_compute_its_own():
    program = """
        import os, signal, threading, warnings
        from gpuio._base.caching import cached_property

        warnings.simplefilter("ignore", DeprecationWarning)
        parent, begun, forked = os.getpid(), threading.Event(), threading.Event()

        class Client:
            @cached_property
            def settings(self):
                if os.getpid() == parent:
                    begun.set()
                    forked.wait()
                return [os.getpid()]

        threading.Thread(target=lambda: Client().settings).start()
        begun.wait()
        if not os.fork():
            signal.alarm(20)
            client = Client()
            os._exit(client.settings is not client.settings or client.settings != [os.getpid()])
        forked.set()
        print(os.wait()[1])
    """
    assert run_python(program) == "0"
