"""What importing the package needs and does, each time in a new interpreter."""

import subprocess
import sys
from textwrap import dedent

EXTRAS = ["boto3", "botocore", "psycopg", "rich", "typer"]


def run(code, *, without=()):
    """The output of `code`, where the modules in `without` cannot be imported."""
    prelude = f"import sys; sys.modules.update(dict.fromkeys({list(without)}))\n"
    command = [sys.executable, "-W", "always", "-c", prelude + dedent(code)]
    return subprocess.run(command, capture_output=True, text=True)


def test_importing_is_silent_and_opens_no_socket():
    done = run("""
        import urllib3  # It binds a socket at import, to learn whether the machine has IPv6.

        def refuse_sockets(event, args):
            if event.startswith("socket.") and event != "socket.gethostname":
                print(event, args)
                raise OSError(event)

        sys.addaudithook(refuse_sockets)
        import langchain_session_memory
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_an_agent_needs_no_extra_and_not_langchains_chat_history_module():
    code = """
        from langchain.agents import create_agent
        from langchain_core.language_models import FakeListChatModel
        from langchain_session_memory import *

        with SessionMemory(":memory:", recall=None, token_counter=len) as memory:
            agent = create_agent(
                FakeListChatModel(responses=["Hi"]),
                checkpointer=memory.checkpointer,
                middleware=[memory.middleware()],
            )
            agent.invoke({"messages": "Hello"}, {"configurable": {"thread_id": "t"}})
            print(*(message.text for message in memory.session("t").transcript()))
    """
    done = run(code, without=[*EXTRAS, "langchain_core.chat_history"])
    assert done.stdout == "Hello Hi\n", done.stderr


def test_a_missing_extra_is_named_in_the_error():
    code = """
        from langchain_session_memory import MissingExtraError, S3Skills, S3Text, SessionMemory

        for use in (
            lambda: SessionMemory("postgresql:///unused"),
            lambda: S3Skills("unused").get(),
            lambda: S3Text("unused", "key").get(),
        ):
            try:
                use()
            except MissingExtraError as error:
                print(str(error).split()[-1])
    """
    done = run(code, without=EXTRAS)
    assert done.stdout.split() == [
        f"'langchain-session-memory[{extra}]'" for extra in ("postgres", "s3", "s3")
    ], done.stderr
