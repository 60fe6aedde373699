"""Keeps the tests, and the processes that they start, off the network, and collections cheap."""

import gc
import os

import pytest

# tiktoken downloads its vocabulary with `requests`, which refuses an HTTPS request before any
# look-up or connection when this file is missing. A copy in TIKTOKEN_CACHE_DIR is still used;
# without one, tokens are estimated.
os.environ["REQUESTS_CA_BUNDLE"] = "/tests-never-download"

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

# Imports make a million objects that live to the end, and that each collection would walk.
gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """What is still alive between two test files is left out of all later collections."""
    gc.collect()
    gc.freeze()
