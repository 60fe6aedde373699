"""The public API, against its snapshot. After a deliberate change:

python -m unit_tests.test_public_api > unit_tests/public_api.txt
"""

import dataclasses
import inspect
from pathlib import Path

import pytest

import langchain_session_memory as package
from langchain_session_memory import (
    Block,
    DatabaseSearch,
    DatabaseSkills,
    Group,
    Session,
    SessionMemory,
    Store,
)

WITHOUT_STORAGE = {
    "chat_history",
    "compaction_node",
    "group",
    "middleware",
    "prompt",
    "session",
    "store",
    "tools",
    "user",
}


HANDLES = ("Group", "Run", "Session", "Store", "User")
"""Users get these from a method, so their constructors are not public."""


def signature(function):
    """With no annotations: how they print depends on the version of Python."""
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(inspect.Signature([p for p in parameters if p.name != "self"]))


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith(package.__name__)


def methods(cls):
    return {
        name: member
        for name, member in inspect.getmembers(cls, inspect.isroutine)
        if is_ours(member) and (name[0] != "_" or name.endswith(("enter__", "exit__")))
    }


def class_lines(cls):
    if issubclass(cls, Exception):
        yield f"class {cls.__name__}({', '.join(base.__name__ for base in cls.__bases__)})"
        return
    yield f"class {cls.__name__}"
    if dataclasses.is_dataclass(cls):
        yield f"    {'frozen ' * cls.__dataclass_params__.frozen}fields{signature(cls)}"
    elif is_ours(cls.__init__) and cls.__name__ not in HANDLES:
        yield f"    __init__{signature(cls.__init__)}"
    for name, method in methods(cls).items():
        yield f"    {'async ' * inspect.iscoroutinefunction(method)}{name}{signature(method)}"


def api_lines():
    for name in sorted(package.__all__):
        member = getattr(package, name)
        yield from class_lines(member) if inspect.isclass(member) else [name + signature(member)]
    blocks = [
        Block("a"),
        Block("b", provider=DatabaseSearch()),
        Block("c", provider=DatabaseSkills()),
    ]
    with SessionMemory(":memory:", blocks=blocks) as memory:
        for instance in (memory, memory.session("s")):
            public = sorted(name for name in vars(instance) if name[0] != "_")
            yield f"attributes of {type(instance).__name__}: {', '.join(public)}"
        for tool in memory.tools():
            yield f"tool {tool.name}({', '.join(tool.args)})"


def test_the_public_api_equals_its_snapshot():
    snapshot = Path(__file__).with_name("public_api.txt").read_text(encoding="utf-8")
    assert list(api_lines()) == snapshot.splitlines()


@pytest.mark.parametrize(
    ("cls", "exempt"),
    [(SessionMemory, WITHOUT_STORAGE), (Session, set()), (Group, set()), (Store, set())],
)
def test_every_method_that_touches_storage_has_an_async_twin(cls, exempt):
    public = {name: method for name, method in methods(cls).items() if name[0] != "_"}
    sync = {name for name, method in public.items() if not inspect.iscoroutinefunction(method)}
    sync -= {"arun"}  # It is entered with `async with`, and not awaited.
    assert {name: signature(public[name]) for name in public.keys() - sync} == {
        f"a{name}": signature(public[name]) for name in sync - exempt
    }


if __name__ == "__main__":
    print(*api_lines(), sep="\n")
