"""What the other tests take for granted."""

from integration_tests.conftest import BRIEF_WAITS


def test_each_brief_wait_is_still_a_name_in_the_package(brief_waits):
    assert {name for _, name in brief_waits} == BRIEF_WAITS
