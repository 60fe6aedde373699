"""The fingerprint that is stored with a prompt. A change renders every session's prompt again."""

from pathlib import Path

import pytest
from langchain_core.embeddings import FakeEmbeddings
from langchain_core.vectorstores import InMemoryVectorStore

from langchain_session_memory import (
    Block,
    DatabaseSearch,
    DatabaseSkills,
    DirectorySkills,
    S3Skills,
    S3Text,
    VectorStoreSearch,
)
from langchain_session_memory.blocks.frozen_prompt import fingerprint


class Crm:
    def get(self):
        return "A customer."


@pytest.mark.parametrize(
    ("provider", "released"),
    [
        (None, "M0qiGhnLvKbfpU_8F7sP"),
        ("Be kind.", "uyYyFg8CjL54E92KkBoB"),
        (Path("soul.md"), "3vJkcbCoeGTs8dRBlkJm"),
        (DatabaseSearch(), "ZtgzZdkSFPmKXAyzZest"),
        (DatabaseSkills(), "G2SrdbgSlidQd1yINbqW"),
        (DirectorySkills("/srv/skills"), "BXyFFh7Df4asRlaXzEYS"),
        (VectorStoreSearch(InMemoryVectorStore(FakeEmbeddings(size=2))), "7kpUQ8hkPfVgLbr8yOMK"),
        (S3Skills("bucket", prefix="skills/", keys=["b", "a"]), "wAMu3QGINfpxgrlzt3vR"),
        (S3Text("bucket", "soul.md", default="Hi"), "8xweC4bg6v3Ktq3HVPSL"),
        (Crm(), "xh7r9_z9ZnjIxb88EDNY"),
    ],
)
def test_each_provider_has_the_fingerprint_that_the_first_release_stored(provider, released):
    block = Block("notes", description="Facts", max_tokens=9, scope="user", provider=provider)
    assert fingerprint([block])("ann") == released
