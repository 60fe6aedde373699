"""Each script of the cookbook, run as a user runs it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

COOKBOOK = Path(__file__).parents[1] / "cookbook"
SERVER_VARIABLES = ("AWS_", "PG", "SKILLS_BUCKET", "SESSION_MEMORY_DB")


@pytest.fixture
def run(tmp_path):
    """Runs a script that knows of no server but those in `variables`, and gives its output."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(SERVER_VARIABLES)}
    inherited |= {"AWS_EC2_METADATA_DISABLED": "true", "PYTHONUTF8": "1"}

    def run(script, *, status=0, **variables):
        done = subprocess.run(
            [sys.executable, COOKBOOK / script],
            cwd=tmp_path,
            env=inherited | variables,
            capture_output=True,
            encoding="utf-8",
        )
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run


def test_the_quickstart_runs_alone_and_knows_the_fact_after_a_restart(run, tmp_path):
    before, _, after = run(shutil.copy(COOKBOOK / "quickstart.py", tmp_path)).partition("Restarted")
    assert "Using a scripted model" in before
    assert "You deploy on Fridays." in after
    assert re.search(r"MEMORY .*\[writable\]\n═+\nI deploy on Fridays\.", after)
    assert after.count("[Summary of earlier messages") == 1
    assert "Please remember" not in after
    assert "The full transcript has 24 messages" in after


def test_oslo_is_back_after_the_edit_with_no_call_of_the_extractor(run, tmp_path):
    story = run(shutil.copy(COOKBOOK / "facts.py", tmp_path))
    steps = re.findall(r"Facts: \['Lives in (\w+)\.'\]\. Extractor calls: (\d)", story)
    assert steps == [("Oslo", "1"), ("Bergen", "2"), ("Oslo", "2")]
    assert "You live in Oslo." in story and "human: I live in Oslo." in story


def test_the_hand_built_graph_holds_a_summary_and_loses_no_message(run):
    state, summaries, transcript = map(int, re.findall(r"\d+", run("graph_with_compaction.py")))
    assert (summaries, transcript) == (1, 24)
    assert state < transcript


def test_an_agent_continues_the_chains_conversation(run):
    assert run("chain_with_history.py").splitlines() == [
        "human: Where should I go?",
        "ai: Try Lisbon.",
        "human: When?",
        "ai: Go in May.",
        "human: For how long?",
        "ai: Four days will do.",
    ]


def test_regenerating_and_editing_keep_every_version(run):
    assert run("regenerate_and_edit.py").splitlines() == [
        "Asked: Name my cat. Biscuit.",
        "Regenerated: Name my cat. Pixel.",
        "Edited: Name my dog. Rex.",
        "Switched back: Name my cat. Biscuit.",
        "Name my cat. ['Biscuit.', 'Pixel.']",
        "Name my dog. ['Rex.']",
    ]


def test_the_support_agent_finds_the_article_and_keeps_customers_apart(run):
    output = run("support_agent.py")
    assert "tool: [refunds]\nAnnual plans are refunded in full within 30 days.\nai:" in output
    assert "customer-1 starts with: 'Has an annual plan.'" in output
    assert "customer-2 starts with: ''" in output


def test_the_ag_ui_server_pauses_for_an_approval_and_keeps_the_thread(run):
    assert run("ag_ui_server.py").splitlines() == [
        "'Refund A-17, please.' is paused.",
        "user: Refund A-17, please.",
        "assistant: calls a tool",
        "tool: Refunded A-17.",
        "assistant: The money is on its way.",
    ]


def test_a_skill_in_a_bucket_is_listed_and_loaded(run, minio, bucket):
    listing, _, talk = run("skills_from_s3.py", SKILLS_BUCKET=bucket, **minio.env).partition(
        "human"
    )
    assert "- release-notes: Write release notes" in listing
    assert "Lead with what breaks." not in listing
    assert "Lead with what breaks." in talk


def test_the_assistant_recalls_its_own_users_other_chat_by_meaning(run, minilm):
    output = run("assistant.py", HF_HUB_OFFLINE="1")
    assert re.search(r"\(UTC\)\.\n.* human, in another conversation: The Volvo", output)
    assert "Fiat" not in output


def test_the_deep_agents_transcript_leaves_out_its_subagents_steps(run):
    output = run("deep_agent.py")
    assert "ai: task\ntool: PostgreSQL suits many writers.\n" in output
    assert output.count("ai: write_file") == 1
    assert output.splitlines()[-4:] == [
        "This chat's files: ['/notes.md']",
        "Ann's files: ['/stack.md']",
        "Decisions: Use PostgreSQL.",
        "After deleting Ann: []",
    ]


def test_a_script_that_is_given_no_server_names_the_variable(run):
    assert re.search("^Set .*AWS_ENDPOINT_URL", run("skills_from_s3.py", status=1), re.MULTILINE)
