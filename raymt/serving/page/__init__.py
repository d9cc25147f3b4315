"""The page at `/`, for trying a model in a browser. It is a plain client of the server's API."""

from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

_ASSETS = {"api.js": "text/javascript", "page.js": "text/javascript", "page.css": "text/css"}
# The browser loads only these files, talks only to this server, and parses no string as HTML.
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # an upgrade must not leave an old script with a new page
}

router = APIRouter(include_in_schema=False)


@router.api_route("/", methods=["GET", "HEAD"])
def page() -> Response:
    """Serve the page."""
    return _file("index.html", "text/html")


@router.get("/page/{name}")
def asset(name: str) -> Response:
    """Serve one of the page's scripts, or its style sheet."""
    if name not in _ASSETS:
        raise HTTPException(404, "The page has no such file.")
    return _file(name, _ASSETS[name])


def _file(name: str, media_type: str) -> Response:
    content = files(__name__).joinpath(name).read_bytes()
    return Response(content, media_type=media_type, headers=_HEADERS)
