"""/docs, which shows the OpenAPI schema in Swagger UI. All of its files come from this server."""

from fastapi import APIRouter, HTTPException
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, HTMLResponse
from swagger_ui_bundle import swagger_ui_path

# The newest that this Swagger UI shows. So the schema may have no `null` type and no `const`.
OPENAPI_VERSION = "3.0.3"

_SCRIPT, _STYLE, _ICON = "swagger-ui-bundle.js", "swagger-ui.css", "favicon-32x32.png"
_POLICY = "default-src 'self' 'unsafe-inline'; img-src 'self' data:; frame-ancestors 'none'"

router = APIRouter(include_in_schema=False)


@router.get("/docs")
def docs() -> HTMLResponse:
    """Serve the page. Its URLs are relative, so it works under any prefix."""
    page = get_swagger_ui_html(
        openapi_url="openapi.json",
        title="raymt API",
        swagger_js_url=f"docs/{_SCRIPT}",
        swagger_css_url=f"docs/{_STYLE}",
        swagger_favicon_url=f"docs/{_ICON}",
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
    )
    page.headers["Content-Security-Policy"] = _POLICY
    return page


@router.get("/docs/{name}")
def asset(name: str) -> FileResponse:
    if name not in (_SCRIPT, _STYLE, _ICON):
        raise HTTPException(404)
    return FileResponse(swagger_ui_path / name)
