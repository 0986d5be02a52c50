"""The torch model, the changes that can be made to it, and its plain decoder."""

import os

# With huge pages, a large temporary costs few page faults. torch reads this once, when it makes its first tensor.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
