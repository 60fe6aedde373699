"""What only a folder does. What it shares with a bucket is in test_s3_and_folder_skills.py."""

import os
from pathlib import Path

import pytest

from langchain_session_memory.blocks.providers.skills import DirectorySkills
from langchain_session_memory.errors import InvalidInputError, ProviderError, RefusedError


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "skills").mkdir()
    (tmp_path / "skills" / "deploy").write_text("Ship it")
    return tmp_path / "skills"


@pytest.mark.parametrize("key", ["file", "out/private", "out/new", "dangling", "linked"])
def test_a_link_out_of_the_folder_is_not_listed_read_or_written(folder, tmp_path, key):
    outside = tmp_path / "skills-private"
    outside.mkdir()
    (outside / "private").write_text("Private")
    (folder / "file").symlink_to(outside / "private")
    (folder / "dangling").symlink_to(outside / "new")
    (folder / "out").symlink_to(outside)
    (folder / "linked").mkdir()
    (folder / "linked" / "SKILL.md").symlink_to(outside / "private")
    skills = DirectorySkills(folder)

    assert skills.get() == "- deploy"
    with pytest.raises(RefusedError, match="link out"):
        skills.load(key)
    with pytest.raises(RefusedError, match="link out"):
        skills.set(key, "Changed")
    assert [file.read_text() for file in outside.iterdir()] == ["Private"]


def test_links_within_the_folder_are_followed_but_not_in_circles(folder, tmp_path):
    (folder / "alias").symlink_to("deploy")
    (folder / "circle").symlink_to(".")
    (folder / "itself").symlink_to("itself")
    (tmp_path / "current").symlink_to(folder)
    skills = DirectorySkills(tmp_path / "current")
    assert skills.get() == "- alias\n- deploy"
    assert skills.load("alias") == "Ship it"


def test_a_failed_write_leaves_the_old_text_and_no_other_file(folder, monkeypatch):
    def fail(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(ProviderError, match="No space left"):
        DirectorySkills(folder).set("deploy", "New")
    assert [file.read_text() for file in folder.iterdir()] == ["Ship it"]


def test_a_write_keeps_the_permissions_of_the_file(folder):
    (folder / "deploy").chmod(0o750)
    DirectorySkills(folder).set("deploy", "New")
    assert (folder / "deploy").stat().st_mode & 0o777 == 0o750


def test_a_file_without_read_permission_does_not_fail_the_listing(folder, monkeypatch, caplog):
    def deny(*args):
        raise PermissionError

    with monkeypatch.context() as patch:  # File modes do not stop root.
        patch.setattr(Path, "open", deny)
        assert DirectorySkills(folder).get() == "- deploy"
    assert "No permission to read 'deploy'" in caplog.text


def test_a_missing_folder_is_an_error_that_names_it(tmp_path):
    skills = DirectorySkills(tmp_path / "typo")
    for call in (skills.get, lambda: skills.load("a"), lambda: skills.set("a", "b")):
        with pytest.raises(ProviderError, match=r"No such file.*typo"):
            call()


@pytest.mark.parametrize("path", ["", None, 3])
def test_the_path_must_be_a_path(path):
    with pytest.raises(InvalidInputError, match="path of a folder"):
        DirectorySkills(path)


def test_the_repr_shows_the_path_as_given():
    assert repr(DirectorySkills(Path("skills"))) == "DirectorySkills('skills')"
