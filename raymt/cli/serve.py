"""`raymt serve`."""

from importlib.util import find_spec
from typing import Annotated

import typer

from raymt.cli.options import (
    Beam,
    Device,
    Glossary,
    LengthPenalty,
    NoRepeat,
    Patterns,
    Protect,
    Split,
)
from raymt.errors import RaymtError
from raymt.serving.settings import KEY_VARIABLE, ServerSettings

_EXTRA = ("fastapi", "prometheus_client", "python_multipart", "swagger_ui_bundle", "uvicorn")


def serve(
    model: Annotated[
        str,
        typer.Argument(
            help="A run, a model, a checkpoint, an export, s3://... or models:/NAME@ALIAS.",
            show_default=False,
        ),
    ],
    host: Annotated[
        str, typer.Option(help="The address to listen on; 0.0.0.0 opens it to the network.")
    ] = ServerSettings.host,
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = ServerSettings.port,
    api_key: Annotated[
        str | None,
        typer.Option(help=f"Require this key. {KEY_VARIABLE} sets it unseen by other users."),
    ] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Allow a non-loopback --host with no API key.")
    ] = False,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(help="A site whose pages may call the server, or *. It may be repeated."),
    ] = None,
    access_log: Annotated[
        bool, typer.Option("--access-log", help="Log each request's route and status.")
    ] = False,
    replicated: Annotated[
        bool,
        typer.Option("--replicated", help="Servers share one address; needs --download-folder."),
    ] = False,
    download_folder: Annotated[
        str | None, typer.Option(help="Keep translated files here, for all servers that share it.")
    ] = None,
    max_body: Annotated[
        float, typer.Option(help="The most megabytes in a request or an uploaded file.")
    ] = ServerSettings.max_body,
    max_characters: Annotated[
        int, typer.Option(help="The most characters in a request's texts.")
    ] = ServerSettings.max_characters,
    max_texts: Annotated[
        int, typer.Option(help="The most texts in a request's list.")
    ] = ServerSettings.max_texts,
    max_requests: Annotated[
        int, typer.Option(help="The most requests that are translated or waiting at once.")
    ] = ServerSettings.max_requests,
    module_memory: Annotated[
        float, typer.Option(help="The most megabytes of modules to keep loaded.")
    ] = ServerSettings.module_memory,
    watch: Annotated[
        float, typer.Option(help="Seconds between looks for a new version; 0 never looks.")
    ] = ServerSettings.watch,
    drain: Annotated[
        float, typer.Option(help="Seconds that open requests get after SIGTERM.")
    ] = ServerSettings.drain,
    beam: Beam = None,
    length_penalty: LengthPenalty = None,
    no_repeat: NoRepeat = None,
    split: Split = "auto",
    protect: Protect = "auto",
    glossary: Glossary = None,
    pattern: Patterns = None,
    device: Device = "auto",
) -> None:
    """Serve a model over HTTP, with LibreTranslate's protocol and a page to try it."""
    options = {name: value for name, value in locals().items() if value is not None}
    options |= {"allow_origin": tuple(allow_origin or ()), "pattern": tuple(pattern or ())}
    settings = ServerSettings(**options)
    if missing := [name for name in _EXTRA if not find_spec(name)]:
        raise RaymtError(f"The server needs {', '.join(missing)}. Run: pip install 'raymt[serve]'")
    from raymt.serving import server

    server.serve(settings)
