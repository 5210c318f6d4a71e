"""Renders a chat template as `transformers` does. A template comes from a file, so it runs in Jinja's sandbox."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from torchkiln._extras import need
from torchkiln.errors import InputError

_MOST_CHARACTERS = 2**24
_MOST_STEPS = 2**20


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.cache
def _environment_class() -> Any:
    sandbox, extensions = need("jinja2.sandbox", "A chat template"), need("jinja2.ext", "A chat template")

    class Generation(extensions.Extension):  # type: ignore[name-defined]
        """Marks the assistant's text for training, and changes nothing."""

        tags = frozenset({"generation"})

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    class Environment(sandbox.ImmutableSandboxedEnvironment):  # type: ignore[name-defined]
        intercepted_binops = frozenset({"*", "**"})

        def __init__(self) -> None:
            super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, extensions.loopcontrols])
            self.filters["tojson"] = _to_json
            self.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
            self.steps = 0

        def call(self, /, *arguments: Any, **keywords: Any) -> Any:
            result = super().call(*arguments, **keywords)
            self.steps += 1 + (len(result) if isinstance(result, range) else 0)
            return result if self.steps <= _MOST_STEPS else _refuse(f"it takes over {_MOST_STEPS} steps")

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            sizes = [len(side) if isinstance(side, Sequence) else abs(side) for side in (left, right)]
            if sizes[0] * sizes[1] > _MOST_CHARACTERS or (operator == "**" and sizes[1] > 64):
                _refuse(f"a result of '{operator}' is too large")
            return super().call_binop(context, operator, left, right)

    return Environment


def render(template: str, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
    """The conversation, and the start of the assistant's reply."""
    if not all("role" in message for message in messages):
        raise InputError('Each message needs a role, as in {"role": "user", "content": "Hello"}.')
    environment, pieces, length = _environment_class()(), [], 0
    known = {"tools": None, "documents": None, "add_generation_prompt": True, **variables, "messages": messages}
    try:
        for piece in environment.from_string(template).generate(known):
            pieces.append(piece)
            if (length := length + len(piece)) > _MOST_CHARACTERS:
                _refuse(f"it gives over {_MOST_CHARACTERS} characters")
    except Exception as error:  # whatever the template's own expressions raise
        raise InputError(f"The model's chat template failed: {str(error) or type(error).__name__}") from None
    return "".join(pieces)
