"""What a context tells about its work: statistics, log messages, traces and progress.

These modules read operations through `OperationInfo`, and import nothing else of the core but
`states`.

- stats.py         the counters behind `Context.stats`
- log_buffer.py    holds log messages until the context's lock is free
- trace.py         `Trace`; trace_record.py has its `Record`
- perfetto.py      turns records into the JSON that Perfetto reads
- progress.py      progress callbacks and bars
"""
