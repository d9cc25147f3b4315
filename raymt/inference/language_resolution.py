"""Resolve the language code of a translation request to one of a model's languages."""

import re
from collections.abc import Sequence

from raymt.data.readers.language_codes import primary_code, resolve_language, usual_script
from raymt.errors import RaymtError

_SCRIPT_SUBTAG = re.compile(r"[-_][A-Za-z]{4}(?![A-Za-z])")


def resolve_model_language(code: str, languages: Sequence[str]) -> str:
    """Return the one of `languages` that `code` means, or `code` if there is none.

    A macrolanguage resolves to its only member, as ps does to pbt. A code whose script is not that
    of the model's language, such as sr-Latn for sr, raises an error.
    """
    if code in languages or not isinstance(code, str):
        return code
    resolved = resolve_language(code, languages)
    if resolved not in languages:
        from langcodes.data_dicts import MACROLANGUAGES

        members = [own for own in languages if MACROLANGUAGES.get(own) == primary_code(code)]
        resolved = members[0] if len(members) == 1 else code
    if resolved != code and _SCRIPT_SUBTAG.search(code):
        requested_script, script = usual_script(code), usual_script(resolved)
        if requested_script and script and requested_script != script:
            raise RaymtError(
                f"The model has no {code}. Its {resolved} is usually written in the script "
                f"{script}, not {requested_script}. Give {resolved} to use that language anyway."
            )
    return resolved
