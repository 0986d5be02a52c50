"""What a FastAPI server says of itself at /openapi.json."""

from typing import Any

from gencheck.engines.transport import Transport


def openapi(transport: Transport, *keys: str) -> dict[str, Any]:
    """The object under `keys`; empty if there is none."""
    found: Any = transport.look_object("/openapi.json")
    for key in keys:
        found = found.get(key) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else {}


def request_fields(transport: Transport, schema: str) -> dict[str, Any]:
    return openapi(transport, "components", "schemas", schema, "properties")
