"""The server answers LibreTranslate's clients with the same text as the Translator gives."""

import os
import re
import urllib.error
from pathlib import Path

import pytest
import toy
from deep_translator import LibreTranslator
from deep_translator.exceptions import AuthorizationException
from documents import HTML, MARKDOWN
from libretranslatepy import LibreTranslateAPI
from live_server import in_a_thread

import raymt
from raymt.serving import kept_files
from raymt.serving.protocol import describe_languages

STORED = Path(__file__).parents[1] / "stored" / "format-2"
ENGLISH, GERMAN = "two three seven eight twelve", "zwei drei sieben acht zwölf"
FIELDS = {"q": ENGLISH, "source": "en", "target": "de"}
NUMBERS = "".join(f"{7**power}\n" for power in range(300))  # they do not compress
MULTIPART = "multipart/form-data; boundary=b"
UNTIDY = (
    "ONE TWO FIVE\r\n\r\n  one {name} <b>six</b> ten 🙂. Two four nine.\n\u200b\n€7.45 \0 a&b=c+d\n"
)


@pytest.fixture(scope="module")
def server(trained):
    with in_a_thread(trained.folder, max_body=0.1, max_characters=3000, max_texts=50) as client:
        yield client


@pytest.fixture(scope="module")
def translator(trained):
    return raymt.Translator(trained)


def test_the_published_clients(server):
    client = LibreTranslateAPI(server.url)
    assert client.translate(ENGLISH, "en", "de") == GERMAN
    assert client.translate(GERMAN, "auto", "en") == ENGLISH
    assert client.detect(GERMAN)[0]["language"] == "de"
    assert client.languages()[1] == {
        "code": "de",
        "name": "German",
        "targets": ["en", "fr"],
        "zero_shot": [],
        "rtl": False,
    }
    deep = LibreTranslator("de", "en", api_key="unused", custom_url=f"{server.url}/")
    assert deep.translate(GERMAN) == ENGLISH


@pytest.mark.parametrize("way", ["json", "data", "params", "multipart"])
def test_untidy_text_comes_back_as_from_the_translator(server, translator, way):
    fields = FIELDS | {"q": UNTIDY, "source": "en-US"}
    sent = {way: fields}
    if way == "multipart":
        sent = {"files": {name: (None, value) for name, value in fields.items()}}
    expected = translator.translate(UNTIDY, "en", "de")
    assert server.post("/translate", **sent).json() == {"translatedText": expected}


def test_lists(server, translator, corpus):
    lines = ["", *toy.lines(corpus / "test.en"), f"{ENGLISH}\n{ENGLISH}"]
    assert server.translate(lines) == [translator.translate(line, "en", "de") for line in lines]
    assert server.translate([]) == []
    repeated = server.post("/translate", data=FIELDS | {"q": [ENGLISH, ""]})
    assert repeated.json() == {"translatedText": [GERMAN, ""]}


def test_html(server, translator):
    pages = [HTML, f"<p>{ENGLISH}</p>", "one &amp; <i>two</i> six"]
    expected = [translator.translate_document(page, "en", "de", "html") for page in pages]
    assert server.translate(pages, format="html") == expected
    page = f"<script>{'the quick and the dead; ' * 20}</script><p>{GERMAN}</p>"
    assert server.translate(page, "auto", "en", format="html") == page.replace(GERMAN, ENGLISH)


def test_alternatives_are_the_n_best_list(server, translator):
    best, *others = (own["text"] for own in translator.n_best(ENGLISH, "en", "de", 7)[0])
    assert len(others) > 4
    expected = {"translatedText": best, "alternatives": others}
    assert server.ask(ENGLISH, alternatives=6).json() == expected
    two = server.ask([f"{ENGLISH}\n42", "42"], alternatives=6).json()
    assert two["alternatives"] == [[f"{text}\n42" for text in others], []]


def test_each_text_of_a_list_has_its_own_source(server):
    answer = server.ask([ENGLISH, "deux trois sept huit douze", GERMAN], "auto").json()
    assert answer["translatedText"] == [GERMAN] * 3
    assert [own["language"] for own in answer["detectedLanguage"]] == ["en", "fr", "de"]
    assert all(50 < own["confidence"] <= 100 for own in answer["detectedLanguage"])


def test_a_short_text_keeps_its_own_source_unless_that_is_unclear(server):
    texts = ["A dog runs.", "Ein Hund rennt.", "12:30", "Zwei Männer stehen vor einem großen Haus."]
    detected = server.ask(texts, "auto", "fr").json()["detectedLanguage"]
    assert [own["language"] for own in detected] == ["en", "de", "de", "de"]


def test_only_a_clear_text_is_taken_for_the_target(server):
    for text in ("A man sings.", "Permission denied", "Send message"):
        assert server.ask(text, "auto", "de").json()["detectedLanguage"]["language"] != "de"
    refused = server.upload("a.txt", GERMAN.encode(), "auto", "de")
    assert refused.status_code == 400 and "in the target language" in refused.text


def test_each_line_of_a_mixed_text_is_translated_from_its_own_language(server):
    german = "Ein Hund rennt mit seinem Besitzer über den Strand und die Kinder spielen."
    english, french = "A man sits on a bench.", "deux trois sept huit douze"
    expected = [german, server.translate(english), "", GERMAN]
    lines = [german, english, "", french]
    assert expected[1] != english
    answer = server.ask("\n".join(lines[:2]), "auto").json()
    assert answer["translatedText"].split("\n") == expected[:2]
    assert answer["detectedLanguage"]["language"] == "en"
    assert server.translate("\n".join(lines), "auto").split("\n") == expected
    html = "<p>{}</p>" * len(lines)
    assert server.translate(html.format(*lines), "auto", format="html") == html.format(*expected)
    url = server.upload("a.txt", "\n".join(lines), "auto").json()["translatedFileUrl"]
    assert server.get(url).text.split("\n") == expected


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("Un perro corre por la playa con su dueño. Los niños juegan en el agua.", "Spanish"),
        ("これは日本語の文章です。", "Japanese"),
    ],
)
def test_a_language_that_the_model_lacks_is_refused(server, text, language):
    answers = [server.ask(q, "auto") for q in (text, [ENGLISH, text], f"{ENGLISH}\n" * 80 + text)]
    answers += [server.ask(f"<p>{text}", "auto", format="html")]
    answers += [server.upload("a.txt", text.encode(), "auto")]
    for answer in answers:
        assert answer.status_code == 400
        assert f"seems to be in {language}" in answer.json()["error"]
    assert server.ask(text, "en").is_success


@pytest.mark.parametrize("text", ["12:30", "これは日本語の文章です。"])
def test_text_in_none_of_the_languages_has_no_confidence(server, text):
    (found,) = server.post("/detect", json={"q": text}).json()
    assert found["confidence"] < 5


def test_a_list_is_detected_as_one_text(server):
    answer = server.post("/detect", json={"q": ["12:30", *GERMAN.split()]})
    assert answer.json()[0]["language"] == "de"


def test_libretranslates_own_language_codes(corpus, tmp_path):
    codes = {"zh-Hans": "en", "zh-Hant": "cs", "pt": "de", "pt-BR": "fr"}
    data = {"train": [{"path": "train.{lang}", "codes": codes}]}
    run = raymt.train(toy.brief(corpus, tmp_path, languages=list(codes), data=data))
    with in_a_thread(run.folder, beam=1) as server:
        server.translate("jedna", "zt", "pb")
        (sample,) = server.samples("sentences_total")
        assert sample.labels == {"source": "zh-Hant", "target": "pt-BR"}


def test_languages_that_no_detector_knows_are_told_by_their_vocabularies(corpus, tmp_path):
    data = {"train": [{"path": "train.{lang}", "codes": {"qaa": "cs", "qab": "fr"}}]}
    run = raymt.train(toy.brief(corpus, tmp_path, languages=["en", "qaa", "qab"], data=data))
    with in_a_thread(run.folder) as server:
        for code, file in {"en": "en", "qaa": "cs", "qab": "fr"}.items():
            for line in toy.lines(corpus / f"test.{file}")[:5]:
                assert server.post("/detect", json={"q": line}).json()[0]["language"] == code


def test_names_scripts_and_zero_shot_directions():
    codes = ["pt-BR", "arb_Arab", "he", "simple"]
    entries = describe_languages(codes, {("he", "pt-BR"), ("he", "simple")}, {("he", "simple")})
    assert [own.name for own in entries][::2] == ["Portuguese (Brazil)", "Hebrew"]
    assert [own.rtl for own in entries] == [False, True, True, False]
    assert (entries[2].targets, entries[2].zero_shot) == (["pt-BR", "simple"], ["simple"])
    assert entries[3].name == "simple"


@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        ({"json": {"source": "en", "target": "de"}}, 400, "has no `q`"),
        ({"json": FIELDS | {"target": None}}, 400, "has no `target`"),
        ({"json": FIELDS | {"q": [1]}}, 400, "`q` is not valid"),
        ({"json": FIELDS | {"format": "docx"}}, 400, "'text' or 'html'"),
        ({"json": FIELDS | {"glossary": {"one": " "}}}, 400, "`glossary` is not valid"),
        ({"json": FIELDS | {"glossary": dict.fromkeys(range(201), "a")}}, 400, "201 terms"),
        ({"data": FIELDS | {"glossary": "one=eins"}}, 400, "must be a JSON object"),
        ({"json": FIELDS | {"alternatives": 11}}, 400, "less than or equal to 10"),
        ({"json": FIELDS | {"target": "xx"}}, 400, "The languages are: en, de, fr"),
        ({"json": FIELDS | {"q": "<p>one <!-- two", "format": "html"}}, 400, "not valid HTML"),
        ({"json": FIELDS | {"q": ["one " * 400] * 2}}, 400, "3,200 characters"),
        ({"json": FIELDS | {"q": ["one"] * 51}}, 400, "the limit is 50"),
        ({"json": FIELDS | {"q": [1] * 20_000}}, 400, "20,000 texts, and the limit is 50"),
        ({"json": [1]}, 400, "JSON object"),
        ({"content": '{"q": "one'}, 400, "not valid JSON"),
        ({"content": '{"q":' * 15_000}, 400, "not valid JSON"),
        ({"content": r'{"q": "\ud83d", "source": "en", "target": "de"}'}, 400, "unicode|decoded"),
        ({"content": "q=f%FCnf&source=de&target=en"}, 400, "not UTF-8"),
        ({"content": "x", "headers": {"Content-Type": "multipart/form-data"}}, 400, "boundary"),
        ({"content": "x", "headers": {"Content-Type": MULTIPART}}, 400, "multipart"),
        ({"content": "x" * 100_001}, 413, "0.1 MB"),
        ({"content": [b"x" * 60_000] * 2}, 413, "0.1 MB"),  # in chunks, with no length
    ],
)
def test_bad_requests_are_told_their_cause(server, sent, status, cause):
    answer = server.post("/translate", **sent)
    assert answer.status_code == status
    assert re.search(cause, answer.json()["error"])
    assert server.translate(ENGLISH) == GERMAN


def test_a_client_that_is_still_sending_gets_its_refusal(server):
    with pytest.raises(urllib.error.HTTPError, match="413"):
        LibreTranslateAPI(server.url).translate("x" * 30_000_000, "en", "de")


def test_the_api_is_documented_with_no_file_from_elsewhere(server):
    files = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", server.get("/docs").text)
    assert len(files) == 4
    assert all("//" not in name and server.get(f"/{name}").is_success for name in files)
    assert server.get("/docs/index.html").status_code == 404
    paths = server.get("/openapi.json").json()["paths"]
    assert paths.keys() >= {"/translate", "/translate_file", "/detect", "/languages", "/ready"}
    for path in ("/translate", "/detect"):  # "Try it out" sends these examples
        body = paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        example = {name: body["properties"][name]["example"] for name in body["required"]}
        assert server.post(path, json=example).is_success


def test_unknown_paths_and_methods_have_the_same_kind_of_error(server):
    assert server.get("/translate").json() == {"error": "Method Not Allowed. See /docs."}
    assert server.post("/suggest", json=FIELDS).status_code == 403
    assert server.get(f"/{ENGLISH}").status_code == 404
    assert "seven" not in server.get("/metrics").text


def test_files(server, translator):
    link = server.upload("..\\Über uns.MD", MARKDOWN.encode("utf-16")).json()["translatedFileUrl"]
    download = server.get(link)
    assert download.text.lstrip("\ufeff") == translator.translate_document(
        MARKDOWN, "en", "de", "markdown"
    )
    assert download.headers["content-disposition"].endswith("''%C3%9Cber%20uns.de.MD")
    assert server.get(link[:-1]).status_code == 404
    text = server.upload("a.txt", f"{GERMAN}\n\n{GERMAN}\n".encode(), "auto", "en").json()
    assert server.get(text["translatedFileUrl"]).text == f"{ENGLISH}\n\n{ENGLISH}\n"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.docx", b"PK", "ends in one of: .txt, .html"),
        ("a.txt", "one\nfünf".encode("cp1252"), "line 2 is not valid utf-8. Save it"),
        ("a.txt", b"\x7fELF\0\0\0\0\0", "not a text file"),
        ("a.xlf", b"<xliff", "The document"),
        ("a.txt", b"one " * 1000, "A paragraph has 4,000 characters"),
    ],
)
def test_bad_files(server, name, content, cause):
    answer = server.upload(name, content)
    assert answer.status_code == 400
    assert cause in answer.json()["error"]


def link_to(server, text, **more):
    """Upload a text, and return its translation's link without the server's address."""
    answer = server.upload("a.txt", text, **more)
    return answer.json()["translatedFileUrl"].removeprefix(server.url)


def test_a_download_url_contains_neither_text_nor_file_name(server):
    url = server.upload("Dismissal of Zebedee.txt", ENGLISH).json()["translatedFileUrl"]
    assert re.fullmatch(rf"{server.url}/download_file/translation\.txt\?token=[0-9a-f]{{32}}", url)
    renamed = server.get(url.replace("translation.txt", "setup.exe"))
    assert renamed.headers["content-disposition"].endswith("''Dismissal%20of%20Zebedee.de.txt")


def test_replicas_that_share_a_folder_link_to_files_of_any_size(trained, tmp_path):
    (foreign := tmp_path / "notes.download").write_text("not the server's")
    os.utime(foreign, (0, 0))
    options = {"replicated": True, "download_folder": str(tmp_path)}
    with in_a_thread(trained.folder, **options) as one:
        link = link_to(one, NUMBERS + ENGLISH)
    (kept,) = set(tmp_path.iterdir()) - {foreign}
    assert kept.stat().st_mode & 0o777 == 0o600
    with in_a_thread(trained.folder, **options) as other:
        assert other.get(link).text == NUMBERS + GERMAN
        assert other.get("/download_file/a.txt?token=notes").status_code == 404
        os.utime(kept, (0, 0))
        assert other.get(link).status_code == 404
        link_to(other, ENGLISH)
    assert foreign.exists() and not kept.exists()


@pytest.mark.parametrize("in_a_folder", [False, True])
def test_kept_files_are_bounded_in_size_and_age(in_a_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(kept_files, "KEPT_BYTES", 250_000)
    files = kept_files.FilesInFolder(tmp_path) if in_a_folder else kept_files.FilesInMemory()
    tokens = [digit * 32 for digit in "1234"]
    for token in tokens:
        files.put(token, bytes(100_000))
    assert sum(files.get(token) is not None for token in tokens) == 2 and files.get(tokens[-1])
    monkeypatch.setattr(kept_files, "KEPT_SECONDS", -1)
    assert files.get(tokens[-1]) is None


def test_an_api_key_and_other_sites(trained, server, monkeypatch):
    monkeypatch.setenv("RAYMT_API_KEY", "sésame")
    with in_a_thread(trained.folder, allow_origin=("https://a.example/",)) as locked:
        refused = [locked.ask(ENGLISH), locked.ask(ENGLISH, api_key="sesame")]
        refused += [locked.post("/detect", json={"q": "a"}), locked.upload("a.txt", "one")]
        assert [answer.status_code for answer in refused] == [403] * 4
        with pytest.raises(AuthorizationException):
            LibreTranslator("de", "en", api_key="no", custom_url=f"{locked.url}/").translate("eins")
        assert LibreTranslateAPI(locked.url, "sésame").translate(ENGLISH, "en", "de") == GERMAN
        assert locked.get("/frontend/settings").json()["keyRequired"]
        for client, origin, is_allowed in [(locked, "a", 1), (locked, "b", 0), (server, "a", 0)]:
            headers = client.get(
                "/languages", headers={"Origin": f"https://{origin}.example"}
            ).headers
            assert ("access-control-allow-origin" in headers) == is_allowed
    with in_a_thread(trained.folder, api_key="k") as locked:
        answer = locked.post("/translate", json=FIELDS, headers={"Authorization": "Bearer k"})
        assert answer.json() == {"translatedText": GERMAN}


@pytest.mark.parametrize("name", ["cpg", "export", "lstm", "pairwise", "shared"])
def test_every_kind_of_model_is_served_as_it_translates(name):
    translator = raymt.Translator(STORED / name)
    with in_a_thread(STORED / name) as server:
        for source, target in translator.directions:
            words = toy.WORDS[source]
            lines = [" ".join(words[start : 2 * start + 2]) for start in range(4)]
            server.translate(lines[1], source, target)  # so that the batch has remembered states
            expected = translator.translate(lines, source, target)
            assert server.translate(lines, source, target) == expected
        if name == "export":
            assert "cannot translate from" in server.ask("a", target, source).json()["error"]


def test_a_requests_glossary_applies_to_that_request_only(server, translator, tmp_path):
    (path := tmp_path / "terms.csv").write_text("en,de\nseven,Acme\n")
    expected = translator.translate(ENGLISH, "en", "de", glossary=path)
    assert "Acme" in expected
    assert server.translate(ENGLISH, glossary={"Seven": "Acme"}) == expected
    form = {"glossary": '{"seven": "Acme"}'}
    assert server.post("/translate", data=FIELDS | form).json() == {"translatedText": expected}
    url = server.upload("a.html", f"<p>{ENGLISH}</p>", **form).json()["translatedFileUrl"]
    assert server.get(url).text == f"<p>{expected}</p>"
    assert server.translate(ENGLISH) == GERMAN


def test_the_options_of_translate_apply(trained, translator, tmp_path):
    (glossary := tmp_path / "terms.csv").write_text("en,de\nseven,Acme\n")
    line = f"{ENGLISH} §x"
    with in_a_thread(trained.folder, beam=1, glossary=str(glossary), pattern=("§x",)) as server:
        options = {"beam": 1, "patterns": ["§x"]}
        expected = translator.translate(line, "en", "de", glossary=glossary, **options)
        assert "Acme" in expected and server.translate(line) == expected
        merged = server.translate(line, glossary={"three": "Trio"})
        assert "Acme" in merged and "Trio" in merged
        overridden = server.translate(line, glossary={"seven": "Zenith"})
        assert "Zenith" in overridden and "Acme" not in overridden
        # The glossary has no French.
        assert server.translate(line, "en", "fr") == translator.translate(
            line, "en", "fr", **options
        )
