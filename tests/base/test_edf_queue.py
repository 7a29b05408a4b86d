import math

from hypothesis import example, given
from hypothesis import strategies as st

from gpuio._base.edf_queue import EdfEntry, EdfQueue

# Few, so that they recur: a request with host and GPU buffers queues twice under one key.
KEYS = st.tuples(st.sampled_from([1.0, 2.0, math.inf]), st.integers(0, 3))


@example([(1.0, 0), (1.0, 1), 1, (1.0, 1), 0])
@given(st.lists(KEYS | st.integers(0, 99), max_size=300))
def test_the_head_is_the_first_by_key_and_then_by_arrival(events):
    line, model = EdfQueue(), []
    for event in events:
        if isinstance(event, tuple):
            waiter = EdfEntry()
            waiter.key, waiter.arrived = event, 0.0
            line.push(waiter)
            model.append(waiter)
        elif model:
            line.remove(model.pop(event % len(model)))
        assert line.waiting == len(model)
        assert not model or line.head(0.0) is min(model, key=lambda waiter: waiter.key)
