"""What a context tells about its work: statistics, log messages, traces and progress.

These modules read operations through `OperationInfo`, and import nothing else of the core but
`states`.
"""
