import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from sqlalchemy import create_engine

from langchain_session_memory import InvalidInputError
from langchain_session_memory.storage.locations import parse_url


def handed_to_psycopg(text):
    url = parse_url(text)
    given = create_engine(url).dialect.create_connect_args(url)[1]
    given.pop("context", None)
    return conninfo_to_dict(make_conninfo(**given))


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://",
        "postgres://u:p%40ss+word@a:1,b:2/my%20db?target_session_attrs=any",
        "postgresql://[::1]:5433/db",
        "postgresql://%2Fvar%2Frun%2Fpostgresql/db",
        "postgresql:///db?host=/tmp&port=5433",
        "postgresql://a:5432/db?user=ann@corp&password=a+b",
        "postgresql://a/db?options=-c%20search_path%3Dx",
        "host=a,b port=1,2 dbname=db",
        " user = ann  password='it\\'s a://b' sslmode=require",
        "service=chat",
        "host=a password=x?host=b:1",
        "postgresql://a:1,b:2/db?options=-c%20TimeZone%3DEtc/GMT+1",
    ],
)
def test_what_libpq_reads_reaches_psycopg_unchanged(text):
    assert handed_to_psycopg(text) == conninfo_to_dict(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("host=a,b port=1", {"host": "a,b", "port": "1,1"}),
        ("hostaddr=127.0.0.1,127.0.0.2 port=1,2", {"host": ",", "port": "1,2"}),
        ("postgresql+psycopg:///db?host=a:1&host=b:2", {"host": "a,b", "port": "1,2"}),
        ("postgresql://u:12/ab@a/db", {"password": "12/ab", "host": "a"}),
        ("postgresql+asyncpg://a/db?ssl=verify-full", {"sslmode": "verify-full"}),
        ("postgresql+asyncpg://a/db?ssl=true&statement_cache_size=0", {"sslmode": "require"}),
        (
            "postgresql+asyncpg://a/db?timeout=5&prepared_statement_cache_size=0",
            {"connect_timeout": "5"},
        ),
        ("postgresql://u:50%x@a/db", {"password": "50%x"}),
        ("postgresql://a/db?options=-c+search_path=x", {"options": "-c search_path=x"}),
    ],
)
def test_short_forms_and_sqlalchemys_are_read_too(text, expected):
    assert expected.items() <= handed_to_psycopg(text).items()


@pytest.mark.parametrize("path", ["user=7/memory.db", "/data/host=1/memory.db"])
def test_a_path_may_hold_an_equals_sign(path):
    assert parse_url(path).database == path


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://u:a@secret@a/db",
        "host=a password=my secret",
        "Host=a;Password=secret",
        b"postgresql://u:secret@a/db",
    ],
)
def test_an_error_does_not_repeat_a_password(text):
    with pytest.raises(InvalidInputError) as raised:
        parse_url(text)
    assert "secret" not in str(raised.value) and raised.value.__cause__ is None
