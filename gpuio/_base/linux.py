"""Linux's constants that a Python built on old headers lacks, as conda's are."""

import os

O_PATH = 0o10000000
O_TMPFILE = 0o20000000 | os.O_DIRECTORY
MADV_FREE = 8
MADV_HUGEPAGE = 14
