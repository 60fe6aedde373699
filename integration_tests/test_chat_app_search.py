"""The chat app's search finds titles and messages, in pages, and leads to each."""

from integration_tests.chat_app import (  # noqa: F401
    IDLE,
    QUESTIONS,
    ada_fixture,
    app_fixture,
    chromium_fixture,
    open_tab_fixture,
)


def test_each_hit_leads_to_its_message_whichever_branch_the_chat_is_on_by_then(app, ada):
    ada.say("hello", "otter")
    ada.use("[title=Edit]")
    ada.enter(".question textarea", "otter in the river")
    ada.shows(f"{IDLE} {QUESTIONS}", ["hello", "otter in the river"])
    chat = app.only_chat()
    versions = chat.branches(chat.nodes()[1].id)
    ada.search("otter")
    for node in [*versions, *versions]:
        ada.open_menu()
        ada.use(f"[name='hit {node.id}']")
        ada.shows(".found:focus", [node.message.text])
        ada.sees(".found")

    ada.go_to("")
    chat.switch(versions[0].id)
    ada.open_menu()
    ada.use(f"[name='hit {versions[1].id}']")
    ada.shows(".found:focus", ["otter in the river"])


def test_titles_and_messages_are_found_in_pages_and_each_hit_names_its_chat(app, ada):
    for number in range(25):
        chat = app.memory.session(number, "ada")
        chat.append("I saw an otter")
        chat.rename(f"Walk {number}" if number > 6 else f"Zoo {number}")
    titles = {info.title for info in app.memory.sessions()}

    ada.search("otter")
    assert len(ada.shows(".hit b")) == 20
    ada.use(".more-messages")
    ada.until(lambda: sorted(ada.texts(".hit b")), sorted(titles))
    assert ada.texts(".more-messages") == [] and ada.texts("#chats :focus")

    app.memory.session(0).set_metadata({"archived": True})
    ada.search("zoo")
    assert len(ada.shows("#chats a")) == 5
    ada.use(".more-titles")
    ada.shows("#chats a", [f"Zoo {number}" for number in range(6, -1, -1)])
    ada.use("#chats a")
    ada.shows("h1", ["Zoo 0"])


def test_common_words_are_found(ada):
    ada.say("Hello", "Will is my brother and IT is my job")
    for query in ("Will", "IT"):
        ada.search(query)
        assert "Will is my brother and IT is my job" in ada.texts(".hit span")
