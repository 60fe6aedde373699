"""The same files make the same skills in a folder and in a bucket."""

import codecs
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from langchain_session_memory.blocks.providers.s3 import S3Skills
from langchain_session_memory.blocks.providers.skills import (
    MAX_SKILL_BYTES,
    DirectorySkills,
    describe,
)
from langchain_session_memory.errors import RefusedError

DEPLOY = "---\nname: another-name\ndescription: Ship it\n---\nSee notes.md\n"

RESAVED = {
    "as is": lambda name, data: (name, data),
    "BOM": lambda name, data: (name, codecs.BOM_UTF8 + data.removeprefix(codecs.BOM_UTF8)),
    "CRLF": lambda name, data: (name, b"\r\n".join(data.splitlines()) + b"\r\n"),
    "CR": lambda name, data: (name, b"\r".join(data.splitlines()) + b"\r"),
    "lower case": lambda name, data: (name.replace("SKILL.md", "skill.md"), data),
}


@pytest.fixture(params=["folder", "s3"])
def skills_of(request, tmp_path):
    """Stores `{path: text or bytes}` and returns a provider over it."""
    if request.param == "s3":
        client = request.getfixturevalue("minio").client()
        bucket = request.getfixturevalue("bucket")

    def store(files):
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            if request.param == "s3":
                client.put_object(Bucket=bucket, Key=f"skills/{name}", Body=data)
            else:
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_bytes(data)
        if request.param == "s3":
            return S3Skills(bucket, "skills/", client=client)
        return DirectorySkills(tmp_path)

    return store


def test_plain_files_and_skill_folders_are_listed_and_files_beside_a_skill_only_load(skills_of):
    skills = skills_of(
        {
            "deploy/SKILL.md": DEPLOY,
            "deploy/docs/notes.md": "Notes",
            "deploy/undo/SKILL.md": "Undo",
            "team/стиль 1+1.md": "---\ndescription: Use when: writing\n---\n",
            "empty": "",
            ".git/config": "Hidden",
        }
    )
    assert skills.get().splitlines() == [
        "- deploy: Ship it",
        "- deploy/undo",
        "- empty",
        "- team/стиль 1+1.md: Use when: writing",
    ]
    assert skills.load("deploy") == skills.load("deploy/SKILL.md") == DEPLOY
    assert skills.load("deploy/docs/notes.md") == "Notes"
    assert skills.load("deploy/undo") == "Undo"
    assert skills.load("team/стиль 1+1.md").startswith("---")
    assert skills.load("empty") == ""
    assert [skills.load(key) for key in ("missing", "team", "empty/x", "dep")] == [None] * 4


def test_no_files_give_no_listing(skills_of):
    assert skills_of({}).get() is None


@pytest.mark.parametrize("form", RESAVED)
def test_a_skill_saved_another_way_reads_the_same(skills_of, form):
    skills = skills_of(dict([RESAVED[form]("deploy/SKILL.md", DEPLOY.encode())]))
    assert skills.get() == "- deploy: Ship it"
    assert skills.load("deploy") == DEPLOY


@pytest.mark.parametrize("form", RESAVED)
def test_every_published_skill_lists_on_one_line_and_loads(data_dir, skills_of, form):
    root = data_dir / "skills"
    files = {path.relative_to(root).as_posix(): path for path in root.rglob("*") if path.is_file()}
    skills = skills_of(dict(RESAVED[form](name, path.read_bytes()) for name, path in files.items()))

    listed = dict(line[2:].split(": ", 1) for line in skills.get().splitlines())
    assert listed
    assert list(listed) == sorted(n.removesuffix("/SKILL.md") for n in files if "/SKILL.md" in n)
    for name, path in files.items():
        key, text = name.removesuffix("/SKILL.md"), path.read_text("utf-8-sig")
        assert skills.load(key).splitlines() == text.splitlines()
        if key in listed:
            after_field = " ".join(text.split("\ndescription:")[1].split()).lstrip("|>-'\" ")
            assert after_field.startswith(listed[key])
            assert len(listed[key]) > 40


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (DEPLOY.encode("utf-16"), "not UTF-8"),
        ("Привет".encode("cp1251"), "not UTF-8"),
        (b"x" * (MAX_SKILL_BYTES + 1), "over the limit of 262144 bytes"),
    ],
    ids=["UTF-16", "Windows-1251", "too large"],
)
def test_a_bad_file_is_reported_and_spoils_nothing_else(skills_of, caplog, data, cause):
    skills = skills_of({"bad/SKILL.md": data, "deploy/SKILL.md": DEPLOY})
    assert skills.get() == "- bad\n- deploy: Ship it"
    assert f"bad/SKILL.md' is {cause}" in caplog.text
    with pytest.raises(RefusedError, match=cause):
        skills.load("bad")
    skills.set("bad", "Repaired")
    assert skills.load("bad") == "Repaired"


def test_a_file_whose_name_is_no_valid_key_is_reported_and_not_listed(skills_of, caplog):
    assert skills_of({"a\tb": "x", "c": "x"}).get() == "- c"
    assert "'a\\tb' is not a valid key" in caplog.text


@pytest.mark.parametrize(
    "description",
    ["Развёртывание", "Line one\nline: two", "Очень длинное описание. " * 200 + "Конец"],
    ids=["Russian", "two lines", "over 2 KB"],
)
def test_a_saved_description_round_trips(skills_of, description):
    skills_of({}).set("new", "Body", description)
    reopened = skills_of({})
    assert reopened.get()[:1000] == f"- new: {' '.join(description.split())}"[:1000]
    assert describe(reopened.load("new")) == description
    assert reopened.load("new").endswith("---\nBody")


@pytest.mark.parametrize("key", ["deploy", "deploy/SKILL.md"])
def test_saving_a_skill_replaces_its_main_file_and_keeps_its_description(skills_of, key):
    skills = skills_of({"deploy/skill.md": DEPLOY})
    skills.set(key, "New steps")
    skills.set("deploy/notes.md", "Notes")
    assert skills.get() == "- deploy: Ship it"
    assert (
        skills.load("deploy/skill.md") == "---\nname: deploy\ndescription: Ship it\n---\nNew steps"
    )
    assert skills.load("deploy/notes.md") == "Notes"


@pytest.mark.parametrize(
    ("content", "given", "description"),
    [
        ("Steps", "Ship it", "Ship it"),
        (DEPLOY, None, "Ship it"),
        (
            "\ufeff---\r\ndescription: Use when: shipping\r\nlicense: MIT\r\n---\r\n",
            None,
            "Use when: shipping",
        ),
        ("# Shipping a release\nSteps", None, "Shipping a release"),
    ],
)
def test_a_saved_folder_follows_the_specification(skills_of, content, given, description):
    skills = skills_of({})
    skills.set("team/2024/skill.md", content, given)
    before, header, _ = skills.load("team/2024").split("---\n")
    assert before == "" and yaml.safe_load(header).items() >= {
        ("name", "2024"),
        ("description", description),
    }


@pytest.mark.parametrize(
    ("name", "content", "description"),
    [
        *((name, "Steps", "Ship it") for name in ("Deploy", "a_b", "-a", "a--b", "a" * 65)),
        ("deploy", "Steps", "x" * 1025),
        ("deploy", "---\nhint: a: b\n---\n", "Ship it"),
    ],
)
def test_a_new_folder_that_other_agents_would_reject_is_refused(
    skills_of, name, content, description
):
    skills = skills_of({})
    with pytest.raises(RefusedError):
        skills.set(f"{name}/SKILL.md", content, description)
    assert skills.get() is None


def test_a_folder_with_an_unusual_name_can_still_be_edited_and_its_links_load(skills_of):
    skills = skills_of({"My_Skill/SKILL.md": DEPLOY, "My_Skill/docs/a.md": "Notes"})
    skills.set("My_Skill", "New steps")
    assert skills.load("./My_Skill").endswith("New steps")
    assert skills.load("My_Skill/./docs/a.md") == "Notes"


def test_a_text_with_its_own_description_is_saved_as_it_is(skills_of):
    skills = skills_of({"deploy": "---\ndescription: Old\n---\n"})
    skills.set("deploy", DEPLOY)
    assert skills.load("deploy") == DEPLOY


def test_saving_under_the_name_of_a_folder_makes_it_a_skill(skills_of):
    skills = skills_of({"deploy/notes.md": "Notes"})
    skills.set("deploy", DEPLOY)
    assert skills.get() == "- deploy: Ship it"
    assert skills.load("deploy/notes.md") == "Notes"


@pytest.mark.parametrize(
    ("key", "content", "advice"),
    [
        ("deploy/notes.md", "Notes", "single file"),
        ("deploy", "я" * (MAX_SKILL_BYTES // 2), "limit is 262144"),
        ("deploy", "\ud800", "surrogate"),
        ("../deploy", "x", "not a valid key"),
        ("/deploy", "x", "not a valid key"),
    ],
    ids=["under a file", "too large with its header", "surrogate", "parent", "absolute"],
)
def test_a_refused_write_changes_nothing(skills_of, key, content, advice):
    skills = skills_of({"deploy": DEPLOY})
    with pytest.raises(RefusedError, match=advice):
        skills.set(key, content)
    assert skills.get() == "- deploy: Ship it"
    assert skills.load("deploy") == DEPLOY


def test_a_key_that_leaves_the_root_is_not_loaded(skills_of):
    with pytest.raises(RefusedError, match="not a valid key"):
        skills_of({"deploy": DEPLOY}).load("../skills/deploy")


def test_a_skill_of_exactly_the_limit_saves_and_loads(skills_of):
    skills = skills_of({})
    skills.set("big", "x" * MAX_SKILL_BYTES)
    assert len(skills.load("big")) == MAX_SKILL_BYTES


def test_parallel_calls_see_only_whole_skills(skills_of):
    skills = skills_of({})
    texts = [letter * 100_000 for letter in "abcdefgh"]

    def use(text):
        skills.set("shared", text)
        return skills.get(), skills.load("shared") in texts

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(use, texts * 2)) == {("- shared", True)}
