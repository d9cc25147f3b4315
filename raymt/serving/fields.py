"""Read a request's fields, which may come as JSON, as a form or in the query string."""

import json
import secrets
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qsl

from pydantic import BaseModel, ValidationError
from starlette.datastructures import UploadFile
from starlette.requests import Request

from raymt.serving.failures import Refusal

FILE_NAME = "file name"  # the key under which an upload's name is given
_MOST_FIELDS = 10_000


async def read_fields(request: Request) -> dict[str, Any]:
    """Return the fields of the query string, and over them those of the body."""
    body, kind = await request.body(), request.headers.get("content-type", "").lower()
    fields = _from_form(request.scope["query_string"])
    if kind.startswith("multipart/form-data"):
        return fields | await _from_multipart(request, len(body))
    if body and ("json" in kind or body.lstrip().startswith(b"{")):  # curl -d calls all a form
        return fields | _from_json(body)
    return fields | _from_form(body)


def check_key(request: Request, fields: dict[str, Any], key: str | None) -> None:
    """Refuse a request that lacks the server's key, in `api_key` or as a bearer token."""
    if key is None:
        return
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    given = fields.get("api_key") or (token if scheme.lower() == "bearer" else "")
    if not given:
        raise Refusal(403, "This server needs an API key. Send it as `api_key`.")
    ours, theirs = (str(text).strip().encode(errors="backslashreplace") for text in (key, given))
    if not secrets.compare_digest(ours, theirs):
        raise Refusal(403, "The API key is wrong. Ask the server's operator for the right one.")


def checked[Fields: BaseModel](kind: type[Fields], fields: dict[str, Any]) -> Fields:
    """Check the fields against a route's. A null counts as missing, as does a blank option."""
    given = {
        name: value
        for name, value in fields.items()
        if value is not None and (value != "" or name == "q")
    }
    try:
        return kind.model_validate(given)
    except ValidationError as failure:
        error = failure.errors(include_input=False)[0]
    name = error["loc"][0]
    if error["type"] == "missing":
        raise Refusal(400, f"The request has no `{name}`. /docs describes the fields.")
    raise Refusal(400, f"The request's `{name}` is not valid. {error['msg']}. See /docs.")


def _from_json(body: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        where = f" at character {error.pos}" if isinstance(error, json.JSONDecodeError) else ""
        raise Refusal(400, f"The body is not valid JSON{where}. Send JSON in UTF-8.") from None
    if not isinstance(fields, dict):
        raise Refusal(400, 'The body must be a JSON object, as in {"q": "Hallo", ...}.')
    return fields


def _from_form(encoded: bytes) -> dict[str, Any]:
    try:
        pairs = parse_qsl(encoded.decode(), True, errors="strict", max_num_fields=_MOST_FIELDS)
    except UnicodeDecodeError:
        raise Refusal(400, "The request's text is not UTF-8. Convert it to UTF-8.") from None
    except ValueError:
        raise Refusal(400, f"The form has over {_MOST_FIELDS:,} fields. Send fewer.") from None
    return _grouped(pairs)


async def _from_multipart(request: Request, size: int) -> dict[str, Any]:
    pairs: list[tuple[str, Any]] = []
    async with request.form(max_files=1, max_part_size=size) as form:
        for name, value in form.multi_items():
            if isinstance(value, UploadFile):
                pairs += [(name, await value.read()), (FILE_NAME, value.filename)]
            else:
                pairs.append((name, value))
    return _grouped(pairs)


def _grouped(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return a form's fields. `q` is a list if it is repeated, or is spelled `q[]`."""
    pairs = list(pairs)
    fields = dict(pairs)
    texts = [value for name, value in pairs if name in ("q", "q[]")]
    if len(texts) > 1 or "q[]" in fields:
        fields["q"] = texts
    return fields
