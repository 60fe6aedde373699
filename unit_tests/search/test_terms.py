import pytest

from langchain_session_memory.search.terms import MAX_TERMS, terms, tokens


def asked(query):
    return {term for term, stop, _ in tokens(query, query=True) if not stop}


@pytest.mark.parametrize(
    ("text", "queries"),
    [
        ("The café opens on Friday", ["when does the cafe open", "OPENING", "cafe\u0301"]),
        ("Развертывание в пятницу", ["развёртывания", "ПЯТНИЦА"]),
        ("明天部署redis集群", ["部署", "redis", "群"]),
        ("שָׁלוֹם and co\u00adoperate", ["שלום", "cooperate"]),
        ("会議は木曜日です", ["木曜日"]),
        ("배포는 금요일입니다", ["배포"]),
        ("note: see src/app.py for blue-green", ["note:", "blue-green", "src/app.py", "app"]),
    ],
)
def test_words_match_across_case_accents_endings_and_scripts(text, queries):
    for query in queries:
        assert asked(query) and asked(query) <= set(terms(text)), query
    assert not asked("unrelated 无关") & set(terms(text))


def test_stop_words_have_no_terms():
    assert terms("What is it? Что это?") == []


def test_ascii_text_has_the_same_terms_next_to_other_text():
    text = f"Deploying snake_case v2.1 {'x' * 300}"
    assert terms(f"{text} é")[:-1] == terms(text)


@pytest.mark.parametrize("word", ["word ", "слово "])
def test_a_long_text_is_cut_at_the_cap(word):
    assert len(terms(word * (MAX_TERMS + 1))) == MAX_TERMS
