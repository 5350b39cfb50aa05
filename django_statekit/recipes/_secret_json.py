"""Any value as JSON inside a `SecretStr`, so that history and reprs show none of it."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator, SecretStr, WithJsonSchema

from django_statekit.charts.codecs import ANY_PAYLOAD


def to_secret(value: Any) -> Any:
    # A stored value is validated again as it loads.
    is_wrapped = isinstance(value, dict) and value.keys() == {"sealed"}
    if value is None or (is_wrapped and isinstance(value["sealed"], SecretStr)):
        return value
    return {"sealed": SecretStr(json.dumps(ANY_PAYLOAD.store(value), sort_keys=True))}


def from_secret(sealed: Any) -> Any:
    return sealed and ANY_PAYLOAD.load(json.loads(sealed["sealed"].get_secret_value()))


SecretJson = Annotated[Any, BeforeValidator(to_secret), WithJsonSchema({"writeOnly": True})]
