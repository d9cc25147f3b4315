"""LibreTranslate's routes."""

import asyncio
import re
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from raymt.data.text import decoded
from raymt.errors import RaymtError
from raymt.inference.documents.formats import FORMATS, decode_document, format_for
from raymt.serving import protocol
from raymt.serving.downloads import load_download, store_download
from raymt.serving.failures import Refusal
from raymt.serving.fields import FILE_NAME, check_key, checked, read_fields
from raymt.serving.service import Service
from raymt.serving.settings import ServerSettings
from raymt.serving.translation import RequestTranslator

_SUFFIXES = [".txt", *(f".{suffix}" for kind in FORMATS.values() for suffix in kind.suffixes)]
_TEXT_TYPES = ("application/json", "application/x-www-form-urlencoded")
_ERRORS = {
    400: "A field is missing or wrong, or the text is over a limit.",
    403: "The API key is missing or wrong.",
    413: "The body is over its limit.",
    429: "The server is full. Try again after the seconds in Retry-After.",
}

router = APIRouter(tags=["LibreTranslate"])


def _documented(fields: type[BaseModel], *media_types: str) -> dict[str, Any]:
    """Return the OpenAPI description of a route that reads its own fields."""
    content = {name: {"schema": fields.model_json_schema()} for name in media_types}
    errors = {code: {"model": protocol.Error, "description": why} for code, why in _ERRORS.items()}
    body = {"requestBody": {"required": True, "content": content}}
    return {"openapi_extra": body, "responses": errors}


def service_of(request: Request) -> Service:
    """Return the application's service, if that has started."""
    service: Service = request.app.state.service
    if not service.is_ready:
        raise Refusal(503, "The server is starting or stopping. Try again in a moment.")
    return service


@router.post(
    "/translate",
    response_model=protocol.Translation,
    **_documented(protocol.TranslateFields, *_TEXT_TYPES),
)
async def translate(request: Request) -> Response:
    """Translate plain text or HTML. The fields may also be in the query string."""
    service = service_of(request)
    asked, _ = await _read(request, protocol.TranslateFields)
    texts = [asked.q] if isinstance(asked.q, str) else asked.q
    results = await service.run(
        lambda own: own.translate(
            texts, asked.source, asked.target, asked.format, asked.glossary, asked.alternatives
        ),
        _checked_size(texts, service.settings),
        request.receive,
        asked.domain,
    )
    answer: dict[str, list[Any]] = {"translatedText": [result.text for result in results]}
    if asked.source.lower() == protocol.AUTO:
        answer["detectedLanguage"] = [r.detected and r.detected.model_dump() for r in results]
    if asked.alternatives:
        answer["alternatives"] = [result.alternatives for result in results]
    if isinstance(asked.q, str):
        return JSONResponse({name: values[0] for name, values in answer.items()})
    return JSONResponse(answer)


@router.post("/detect", **_documented(protocol.DetectFields, *_TEXT_TYPES))
async def detect(request: Request) -> list[protocol.Detection]:
    """Tell which of the model's languages a text is in. The likeliest comes first."""
    service = service_of(request)
    asked, _ = await _read(request, protocol.DetectFields)
    texts = [asked.q] if isinstance(asked.q, str) else asked.q
    _checked_size(texts, service.settings)
    return await service.run(lambda own: own.detect(texts), 0, request.receive)


@router.get("/languages")
@router.post("/languages", include_in_schema=False)
async def languages(request: Request) -> list[protocol.Language]:
    """List the model's languages, each with those that it can be translated into."""
    return service_of(request).versions.current.languages


@router.post("/translate_file", **_documented(protocol.FileFields, "multipart/form-data"))
async def translate_file(request: Request) -> protocol.TranslatedFile:
    """Translate a file, and answer with the link to its translation, which is in UTF-8."""
    service = service_of(request)
    asked, fields = await _read(request, protocol.FileFields)
    name = re.split(r"[/\\]", str(fields.get(FILE_NAME) or ""))[-1]
    stem, _, suffix = re.sub(r"[^\w .()+-]", "_", name).rpartition(".")
    if f".{suffix.lower()}" not in _SUFFIXES:
        raise Refusal(400, f"Upload a file whose name ends in one of: {', '.join(_SUFFIXES)}.")
    format = format_for(suffix.lower()) or "text"

    def work(translator: RequestTranslator) -> bytes:
        document = _text_of(asked.file, format)
        (done,) = translator.translate(
            [document], asked.source, asked.target, format, asked.glossary
        )
        if done.detected and done.detected.language == translator.language(asked.target):
            advice = "Choose another target, or give the file's source."
            raise Refusal(400, f"The file seems to be in the target language. {advice}")
        return done.text.encode()

    content = await service.run(work, len(asked.file), request.receive, asked.domain)
    name = f"{stem[:100]}.{asked.target}.{suffix}"
    relative_url = await asyncio.to_thread(store_download, service.file_store, name, content)
    return protocol.TranslatedFile(translatedFileUrl=_base_url(request) + relative_url)


@router.get("/download_file/{name}", include_in_schema=False)
def download_file(request: Request, token: str = "") -> Response:
    """Send a translated file. It is a download, so a browser never runs what is in it."""
    encoded_name, content = load_download(service_of(request).file_store, token)
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{encoded_name}",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }
    return Response(content, media_type="application/octet-stream", headers=headers)


@router.post("/suggest", include_in_schema=False)
async def suggest() -> None:
    """Refuse a better translation, as LibreTranslate does when it is not set to collect them."""
    raise Refusal(403, "Suggestions are disabled on this server, which keeps no text.")


@router.get("/frontend/settings")
async def frontend_settings(request: Request) -> dict[str, Any]:
    """Give the limits and the defaults that a client's user interface needs."""
    service = service_of(request)
    entries = service.versions.current.languages
    target = next(own for own in entries if any(own.code in other.targets for other in entries))
    return {
        "apiKeys": service.settings.api_key is not None,
        "keyRequired": service.settings.api_key is not None,
        "charLimit": service.settings.max_characters,
        "frontendTimeout": 500,  # milliseconds to wait for more typing
        "suggestions": False,
        "filesTranslation": True,
        "supportedFilesFormat": _SUFFIXES,
        "language": {
            "source": {"code": protocol.AUTO, "name": "Detect language"},
            "target": {"code": target.code, "name": target.name},
        },
    }


async def _read[Fields: BaseModel](
    request: Request, kind: type[Fields]
) -> tuple[Fields, dict[str, Any]]:
    """Check a request's key and then its fields. Return those, and all that were sent."""
    fields = await read_fields(request)
    settings = service_of(request).settings
    check_key(request, fields, settings.api_key)
    if isinstance(texts := fields.get("q"), list):  # before validation, which visits every item
        _check_limit(len(texts), settings.max_texts, "texts")
    return checked(kind, fields), fields


def _checked_size(texts: list[str], settings: ServerSettings) -> int:
    """Return how many characters the texts have, or refuse them if they are over a limit."""
    size = sum(map(len, texts))
    _check_limit(size, settings.max_characters, "characters")
    return size


def _check_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise Refusal(
            400,
            f"The request has {count:,} {unit}, and the limit is {limit:,}. Send it in parts, or "
            "as a file.",
        )


def _text_of(content: bytes, format: str) -> str:
    """Decode an uploaded file, as UTF-8 unless it shows or declares another encoding."""
    try:
        if format != "text":
            return decode_document([content], "The file", format, "utf-8")
        text = "".join(decoded([content], "The file", "utf-8"))
    except RaymtError as error:  # whose cure is an option of the command line
        raise RaymtError(f"{str(error).partition('. ')[0]}. Save it as text in UTF-8.") from None
    if "\0" in text:
        raise RaymtError("The file is not a text file. Save it as text in UTF-8.")
    return text if "\n" in text else text.replace("\r", "\n")


def _base_url(request: Request) -> str:
    """Return the URL that the application is served under, with any prefix and a last slash."""
    return str(request.url.replace(query="")).removesuffix("translate_file")
