"""Store translated files under random tokens, so that a download URL holds no text or file name."""

import secrets
from urllib.parse import quote

from raymt.serving.failures import Refusal
from raymt.serving.kept_files import FileStore


def store_download(store: FileStore, file_name: str, content: bytes) -> str:
    """Store a file with its name, and return its download URL relative to the server's root."""
    token = secrets.token_hex(16)
    store.put(token, quote(file_name, safe="").encode() + b"\n" + content)
    return f"download_file/translation.{file_name.rpartition('.')[2]}?token={token}"


def load_download(store: FileStore, token: str) -> tuple[str, bytes]:
    """Return the percent-encoded name and the content of the file stored under `token`."""
    if (record := store.get(token)) is None:
        raise Refusal(404, "This link has expired, or is incomplete. Translate the file again.")
    encoded_name, _, content = record.partition(b"\n")
    return encoded_name.decode(), content
