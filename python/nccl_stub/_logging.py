"""The logger that receives the library's events. It is imported with the first event, since `logging` is slow to load."""

import logging

logger = logging.getLogger("nccl_stub")
logger.addHandler(logging.NullHandler())
