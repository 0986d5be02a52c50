"""Values as Python or JSON prints them. Nothing is ever evaluated."""

import ast
import contextlib
import json
import re
import warnings
from typing import Any

from gencheck.readers.base import Unreadable

MAX_LITERAL_CHARS = 2 * 2**20
"""Python's parser needs some hundred times the memory of its input."""

# Raw control characters in a string are what a careless logger makes of a garbage reply.
DECODER = json.JSONDecoder(strict=False)
ENGINE_FIELD = re.compile(
    r"""choices['"]?\s?[:=]\s*+\[\s*+(?:\{|\w+\()|outputs=\[CompletionOutput\(|"""
    r"""(?:generated_text|text_output|(?:finish|done|stop)_reason|tokens_predicted)(?:['"]\s?:\s*+|=)['"\[\dnNsl]|"""
    r"""['"]done['"]\s?:\s*+[tTfF]|['"]object['"]\s?:\s*+['"]response['"]|\bResponse\(id=|['"]content_block_delta|"""
    r"""['"]response\.\w+\.delta['"]|"""
    r"""['"]index['"]:\s*\d+,\s*['"](?:message|delta)['"]"""
)
"""Only an engine's own reply has such a field."""

_JSON_WORDS = {"true": True, "false": False}


def parse_literal(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return DECODER.decode(text)
    if len(text) > MAX_LITERAL_CHARS:
        raise Unreadable(f"it is over the limit of {MAX_LITERAL_CHARS // 2**20} MB for a printed value")
    try:
        with warnings.catch_warnings(action="ignore"):
            return _value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise Unreadable("it holds a printed value that is cut off or damaged") from None


def _value(node: ast.expr | None) -> Any:
    """Beyond `ast.literal_eval`: `nan`, `np.float32(1.5)`, and objects that print their fields."""
    match node:
        case ast.Dict(keys, values):
            return dict(zip(map(_value, keys), map(_value, values), strict=True))
        case ast.List(items) | ast.Tuple(items):
            return [_value(item) for item in items]
        case ast.Call(args=[only], keywords=[]):
            return _value(only)
        case ast.Call(keywords=fields):
            return {field.arg: _value(field.value) for field in fields}
        case ast.Set() | ast.Attribute():
            return None
        case ast.Name(word) | ast.UnaryOp(operand=ast.Name(word)):
            # vLLM prints its finish reason bare.
            return word if word in ("stop", "length") else _JSON_WORDS.get(word)
    return ast.literal_eval(node)  # type: ignore[arg-type]
