import random

from langchain_session_memory.storage.codec import NO_SECRET, Secret

NUMBERS = [0, 1, 2**61, 2**62 - 1, *(random.Random(n).getrandbits(61) for n in range(200))]


def test_a_hidden_number_fits_a_column_and_is_revealed_by_its_own_secret_only():
    one, other = Secret(b"a" * 32), Secret(b"b" * 32)
    for number in NUMBERS:
        hidden = one.hide(number)
        assert 0 <= hidden < 2**62
        assert one.reveal(hidden) == number != other.reveal(hidden)
        assert hidden != number


def test_with_no_secret_numbers_stay():
    assert list(map(NO_SECRET.hide, NUMBERS)) == NUMBERS == list(map(NO_SECRET.reveal, NUMBERS))


def test_a_secret_is_not_shown():
    assert "aaaa" not in repr(Secret(b"a" * 32))
