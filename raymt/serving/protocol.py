"""The fields and answers of LibreTranslate's protocol, which also make up the OpenAPI schema."""

import json
from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal

import langcodes
from pydantic import BaseModel, BeforeValidator, Field, StringConstraints

from raymt.data.readers.language_codes import is_language, primary_code, usual_script
from raymt.languages import Direction

AUTO = "auto"
MOST_ALTERNATIVES = 10
MAX_GLOSSARY_TERMS = 200  # LibreTranslate's limit
LANGUAGE_ALIASES = {"zt": "zh-Hant", "pb": "pt-BR"}  # the codes of LibreTranslate's own models

_RIGHT_TO_LEFT = frozenset("Adlm Arab Aran Hebr Mand Nkoo Rohg Samr Syrc Thaa Yezi".split())


def _described(description: str, example: str) -> Any:
    return Field(description=description, json_schema_extra={"example": example})


def _parse_glossary(value: object) -> object:
    """Decode a form's JSON string, and check the term count before any term is validated."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError("it must be a JSON object of terms and translations") from None
    if isinstance(value, dict) and len(value) > MAX_GLOSSARY_TERMS:
        raise ValueError(f"it has {len(value):,} terms, and the limit is {MAX_GLOSSARY_TERMS}")
    return value


Term = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
Terms = Annotated[
    dict[Term, Term],
    BeforeValidator(_parse_glossary),
    Field(
        description="Source terms, each with its translation.", json_schema_extra={"example": {}}
    ),
]
Source = Annotated[str, Field(max_length=60), _described("A language's code, or `auto`.", AUTO)]
Target = Annotated[str, Field(max_length=60), _described("A language's code.", "en")]
Domain = Annotated[
    str, Field(max_length=60, description="A domain whose adapters to use, if the model has any.")
]
Key = Annotated[str, Field(description="Needed only if the server has a key.")]


class TranslateFields(BaseModel):
    q: str | list[str] = _described("A text, or a list of them.", "Ein Hund rennt.")
    source: Source
    target: Target
    format: Literal["text", "html"] = "text"
    alternatives: int = Field(
        0, ge=0, le=MOST_ALTERNATIVES, description="How many more translations of a text to give."
    )
    glossary: Terms = {}
    domain: Domain = ""
    api_key: Key = ""


class DetectFields(BaseModel):
    q: str | list[str] = _described("A text, or a list that counts as one.", "Ein Hund rennt.")
    api_key: Key = ""


class FileFields(BaseModel):
    file: bytes = Field(
        description="Its name's suffix gives its format.", json_schema_extra={"format": "binary"}
    )
    source: Source
    target: Target
    glossary: Terms = {}
    domain: Domain = ""
    api_key: Key = ""


class Detection(BaseModel):
    confidence: float = Field(description="From 0 to 100.")
    language: str


class Translation(BaseModel):
    """If `q` was a list, each field is a list with an entry for each of its texts."""

    translatedText: str | list[str]
    detectedLanguage: Detection | list[Detection] = Field([], description="If `source` was `auto`.")
    alternatives: list[str] | list[list[str]] = Field([], description="If any were asked for.")


class TranslatedFile(BaseModel):
    translatedFileUrl: str


class Language(BaseModel):
    code: str
    name: str
    targets: list[str]
    zero_shot: list[str] = Field(description="The targets that had no parallel data in training.")
    rtl: bool = Field(description="Whether it is written from right to left.")


class Error(BaseModel):
    error: str


def describe_languages(
    codes: Sequence[str], directions: Collection[Direction], zero_shot: Collection[Direction]
) -> list[Language]:
    """Return the entries of /languages."""
    return [
        Language(
            code=code,
            name=get_language_name(code),
            targets=[target for target in codes if (code, target) in directions],
            zero_shot=[target for target in codes if (code, target) in zero_shot],
            rtl=usual_script(code) in _RIGHT_TO_LEFT,
        )
        for code in codes
    ]


def get_language_name(code: str) -> str:
    """Return a language's name in English, or else its code."""
    if is_language(code):
        for tag in (code, primary_code(code)):
            if langcodes.tag_is_valid(tag):
                return langcodes.Language.get(tag).display_name("en")
    return code
