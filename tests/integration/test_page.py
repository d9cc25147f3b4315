"""The page at `/`, in Chromium, against the real server."""

import re
import shutil
import socket

import pytest
import toy
from live_server import in_a_thread, until
from playwright.sync_api import expect, sync_playwright

import raymt
from raymt.serving import kept_files

HEBREW = "אחת שתיים שלוש ארבע חמש שש שבע שמונה תשע עשר תריסר מאה".split()
ONE, TWO = "one four six nine", "two three five ten"
PATIENCE = 60_000  # milliseconds

expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    local_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[local_only, "--disable-gpu"])


@pytest.fixture(scope="module")
def model(browser, trained, corpus, tmp_path_factory):
    """The toy model with Hebrew added from English, so that its other directions are zero-shot."""
    folder = tmp_path_factory.mktemp("hebrew")
    english, words = toy.lines(corpus / "train.en"), dict(zip(toy.WORDS["en"], HEBREW, strict=True))
    hebrew = [" ".join(map(words.get, line.split())) for line in english]
    for code, lines in (("en", english), ("he", hebrew)):
        (folder / f"train.{code}").write_text("\n".join(lines), encoding="utf-8")
    changes = {"data": {"valid": []}, "train": {"steps": 40, "warmup": 10}}
    tree = toy.config(
        folder, folder / "run", base=str(trained.folder), languages=["en", "he"], **changes
    )
    return raymt.add_language(tree).folder


@pytest.fixture(scope="module")
def translated(model):
    return raymt.Translator(model, device="cpu").translate


@pytest.fixture(scope="module")
def url(model):
    with in_a_thread(model, max_characters=300) as client:
        yield f"{client.url}/"


@pytest.fixture(scope="module")
def context(browser):
    context = browser.new_context(locale="en-GB", permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(PATIENCE)
    return context


@pytest.fixture
def page(context):
    """A tab. The test fails if a script throws in it, or goes against the page's policy."""
    page, problems = context.new_page(), []
    page.on("pageerror", lambda error: problems.append(error.message))
    page.on("console", lambda line: "Content Security" in line.text and problems.append(line.text))
    yield page
    page.close()
    assert problems == []


def choose(page, source, target):
    page.get_by_label("Translate from").select_option(source)
    page.get_by_label("Translate to").select_option(target)


def write(page, text):
    page.get_by_label("Text to translate").fill(text)


def expect_translation(page, text):
    """Wait for exactly this text. Playwright's own comparison would ignore white space."""
    assert text.strip()
    expect(page.locator("#translation")).to_have_js_property("textContent", text)


def expect_error(page, words):
    expect(page.get_by_role("alert")).to_contain_text(words, use_inner_text=True)


def drop(page, files):
    """Drop text files on the page. `files` has the content of each by its name."""
    transfer = page.evaluate_handle(
        """(files) => {
          const transfer = new DataTransfer();
          for (const name in files) transfer.items.add(new File([files[name]], name));
          return transfer;
        }""",
        files,
    )
    page.dispatch_event("#text", "drop", {"dataTransfer": transfer})


def download(page):
    with page.expect_download() as started:
        page.get_by_role("link", name="Download").click()
    return started.value.suggested_filename, started.value.path().read_text(encoding="utf-8")


def test_translating_swapping_and_copying_by_keyboard(page, url, translated):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(url)
    expect(page.get_by_label("Text to translate")).to_be_editable()

    def tab_to(name):
        page.keyboard.press("Tab")
        expect(page.locator(":focus")).to_have_accessible_name(name)

    tab_to("Translate from")
    page.keyboard.type("Eng")
    tab_to("Swap languages")
    tab_to("Translate to")
    page.keyboard.type("Ger")
    tab_to("Text to translate")
    page.keyboard.insert_text(f"{ONE}\n\n{TWO}")
    german = translated([ONE, "", TWO], "en", "de")
    expect_translation(page, "\n".join(german))
    for name in ("Translate a file", "Translation", "Copy"):
        tab_to(name)
    page.keyboard.press("Enter")
    expect(page.get_by_text("Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "\n".join(german)

    page.get_by_label("Swap languages").press("Enter")
    expect(page.get_by_label("Translate from")).to_have_value("de")
    expect(page.get_by_label("Text to translate")).to_have_value("\n".join(german))
    expect_translation(page, "\n".join(translated(german, "de", "en")))
    assert f"{url}translate" in requests
    assert [address for address in requests if not address.startswith(url)] == []


def test_the_language_is_detected_and_a_guessed_target_gives_way(page, url, translated):
    page.goto(url)
    expect(page.get_by_label("Translate to")).to_have_value("en")  # the browser's language
    write(page, text := "one two three seven eight twelve")
    expect(page.locator("#source :checked")).to_have_text("English (detected)")
    expect_translation(page, translated(text, "en", "de"))
    page.get_by_label("Translate to").select_option("en")
    expect(page.get_by_text("This looks like English already")).to_be_visible()


def test_a_zero_shot_direction_into_hebrew_on_a_phone(page, url, translated):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(url)
    text, translation = page.locator("#text"), page.locator("#translation")
    choose(page, "de", "he")
    write(page, "eins vier sechs")
    expect(page.get_by_text("German to Hebrew is zero-shot")).to_be_visible()
    expect_translation(page, translated("eins vier sechs", "de", "he"))
    expect(text).to_have_css("direction", "ltr")
    expect(translation).to_have_css("direction", "rtl")
    expect(translation).to_have_attribute("lang", "he")

    choose(page, "he", "en")
    write(page, link := f"https://example.org/{'a' * 200}")  # one long word, in Latin letters
    expect_translation(page, translated(link, "he", "en"))
    expect(page.get_by_text("zero-shot")).to_be_hidden()
    expect(text).to_have_css("direction", "rtl")
    expect(translation).to_have_css("direction", "ltr")
    above, below = text.bounding_box(), translation.bounding_box()
    assert below["y"] >= above["y"] + above["height"]
    for box in (page.locator("html"), page.locator("#translator"), translation):
        assert box.evaluate("box => box.scrollWidth <= box.clientWidth")


def test_markup_stays_text(page, url, translated):
    page.goto(url)
    choose(page, "en", "de")
    write(page, text := f'<b>{ONE}</b> <img src="x">')
    expect_translation(page, expected := translated(text, "en", "de"))
    assert '<img src="x">' in expected
    drop(page, {"<img src=x>.exe": ""})
    expect_error(page, "<img src=x>.exe")
    expect(page.locator("img, b")).to_have_count(0)


def test_the_policy_holds_in_the_browser(context, url):
    with context.new_page() as page:
        page.goto(url)
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b></b>'")
        with socket.create_server(("127.0.0.1", 0)) as other:
            address = f"http://127.0.0.1:{other.getsockname()[1]}/"
            with page.expect_console_message(lambda line: "connect-src" in line.text):
                page.evaluate("address => { fetch(address).catch(() => {}) }", address)
    assert context.request.get(f"{url}page/__init__.py").status == 404


def test_files_are_dropped_or_chosen_and_then_downloaded(page, url, translated, tmp_path):
    page.goto(url)
    choose(page, "en", "fr")
    drop(page, {"numbers.txt": f"{ONE}\n{TWO}\n"})
    one, two = translated([ONE, TWO], "en", "fr")
    assert download(page) == ("numbers.fr.txt", f"{one}\n{two}\n")

    (tmp_path / "Page.HTML").write_text(f"<p>{TWO}</p>")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Translate a file").click()
    chooser.value.set_files(tmp_path / "Page.HTML")
    expect(page.locator("#document")).to_contain_text(re.compile("Page.HTML.* is ready in French"))
    assert download(page) == ("Page.fr.HTML", f"<p>{two}</p>")

    drop(page, {"a.txt": ONE, "b.txt": TWO})
    expect_error(page, "Drop one file at a time.")
    drop(page, {"large.txt": "one " * 510_000})
    expect_error(page, "over the limit of 2 MB")
    expect(page.get_by_role("link", name="Download")).to_be_hidden()


def test_a_late_answer_is_dropped_and_a_long_text_is_not_sent(page, url, translated):
    page.goto(url)
    choose(page, "en", "de")
    page.route("**/translate", lambda _route: None, times=1)  # holds the first request back
    with page.expect_request("**/translate"):
        write(page, ONE)
    with page.expect_event("requestfailed"):
        write(page, TWO)
    expect_translation(page, translated(TWO, "en", "de"))
    expect(page.locator("#error")).to_be_hidden()

    write(page, "😀" * 301)
    expect(page.locator("#count")).to_have_text("301 / 300")
    expect_error(page, "The text has over 300 characters")
    expect(page.locator("#translation")).to_be_empty()


def test_a_key_is_asked_for_and_a_file_is_downloaded(page, model, translated):
    with in_a_thread(model, api_key="sesame") as client:
        page.goto(client.url)
        choose(page, "en", "de")
        comment = "<!-- ü -->"
        drop(page, {"a.html": f"{comment}<p>{ONE}</p>"})
        expect_error(page, "This server needs an API key")
        page.get_by_label("API key").fill("sesame")
        page.get_by_role("button", name="Try again").click()
        german = translated(ONE, "en", "de")
        assert download(page) == ("a.de.html", f"{comment}<p>{german}</p>")

        page.get_by_label("API key").fill("barley")
        write(page, ONE)
        expect_error(page, "The API key is wrong")
        page.get_by_label("API key").fill("sesame")
        expect_translation(page, german)
        expect(page.locator("#error")).to_be_hidden()


def test_the_page_finds_a_new_language_and_outlasts_its_server(page, trained, model, tmp_path):
    served = shutil.copytree(trained.folder / "model", tmp_path / "model")
    newer = shutil.copytree(model / "model", tmp_path / "newer")
    with in_a_thread(served, watch=0.05) as client:
        page.goto(client.url)
        choose(page, "en", "de")
        expect(page.get_by_label("API key")).to_be_hidden()
        expect(page.get_by_text("3 languages, 6 directions")).to_be_visible()
        before = client.model()
        served.rename(tmp_path / "older")
        newer.rename(served)
        until(lambda: client.model() != before)
        page.evaluate("dispatchEvent(new Event('focus'))")
        expect(page.locator("#target option")).to_have_text(["French", "German", "Hebrew"])
        expect(page.get_by_label("Translate to")).to_have_value("de")
    write(page, ONE)
    expect_error(page, "The server cannot be reached")
    with page.expect_request("**/translate"):
        page.get_by_role("button", name="Try again").click()


def test_typed_text_survives_swaps_and_a_reload(page, url, translated):
    page.goto(url)
    choose(page, "en", "de")
    write(page, ONE)
    expect_translation(page, german := translated(ONE, "en", "de"))
    page.get_by_label("Swap languages").click()
    expect(page.locator("#text")).to_have_value(german)
    write(page, edited := f"{german} zehn")
    page.reload()
    expect(page.locator("#text")).to_have_value(edited)
    expect_translation(page, translated(edited, "de", "en"))
    for expected_text, source in ((ONE, "en"), (edited, "de")):
        page.get_by_role("button", name="Restore my text").click()
        expect(page.locator("#text")).to_have_value(expected_text)
        expect(page.get_by_label("Translate from")).to_have_value(source)


def test_a_slow_request_is_shown_and_a_swap_waits_for_it(page, url, translated):
    page.goto(url)
    choose(page, "en", "de")
    held_routes = []
    page.route("**/translate", lambda route: held_routes.append(route), times=1)
    write(page, ONE)
    expect(page.get_by_text("Still waiting for the server")).to_be_visible()
    page.get_by_label("Swap languages").click()
    expect(page.get_by_label("Translate from")).to_have_value("en")
    held_routes[0].continue_()
    expect(page.locator("#text")).to_have_value(german := translated(ONE, "en", "de"))
    expect_translation(page, translated(german, "de", "en"))
    expect(page.locator("#waiting")).to_be_hidden()


def test_a_file_in_the_target_language_is_kept(page, url, translated, monkeypatch):
    english = "one two three seven eight twelve"
    page.goto(url)
    expect(page.get_by_label("Translate to")).to_have_value("en")
    drop(page, {"a.txt": english})
    expect(page.locator("#document")).to_contain_text("is ready in German")

    page.get_by_label("Translate to").select_option("en")
    drop(page, {"b.txt": english})
    expect_error(page, "in the target language")
    page.get_by_label("Translate to").select_option("fr")
    expect(page.locator("#document")).to_contain_text("is ready in French")
    monkeypatch.setattr(kept_files, "KEPT_SECONDS", -1)  # the server's link has expired
    assert download(page) == ("b.fr.txt", translated(english, "en", "fr"))


@pytest.mark.parametrize(("width", "height"), [(320, 400), (740, 320)])
def test_messages_are_in_a_phones_viewport(page, url, width, height):
    page.set_viewport_size({"width": width, "height": height})
    page.goto(url)
    write(page, "one\n" * 80)
    expect_error(page, "The text has over 300 characters")
    expect(page.locator("#error")).to_be_in_viewport(ratio=0.99)
