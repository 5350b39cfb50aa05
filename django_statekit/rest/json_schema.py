"""Turns pydantic's JSON Schema into a schema of the project's OpenAPI version."""

from copy import deepcopy
from typing import Any

from drf_spectacular.settings import spectacular_settings

Json = dict[str, Any]

_ONE = ("items", "additionalProperties", "not", "propertyNames")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_MAPS = ("properties", "patternProperties")
_NOT_IN_3_0 = ("propertyNames", "patternProperties", "contentMediaType", "contentSchema")


def to_openapi(schema: Json, prefix: str, components: Json) -> Json:
    """Its definitions move to `components`, with `prefix` before their names."""
    is_3_0 = spectacular_settings.OAS_VERSION.startswith("3.0")

    def moved(reference: str) -> str:
        return reference.replace("#/$defs/", f"#/components/schemas/{prefix}")

    def convert(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        for key in node.keys() & _ONE:
            node[key] = convert(node[key])
        for key in node.keys() & _LISTS:
            node[key] = [convert(part) for part in node[key]]
        for key in node.keys() & _MAPS:
            node[key] = {name: convert(part) for name, part in node[key].items()}
        if "$ref" in node:
            node["$ref"] = moved(node["$ref"])
        if mapping := node.get("discriminator", {}).get("mapping"):
            mapping.update({tag: moved(to) for tag, to in mapping.items() if isinstance(to, str)})
        return _as_3_0(node) if is_3_0 else node

    schema = deepcopy(schema)
    for name, definition in schema.pop("$defs", {}).items():
        components[prefix + name] = convert(definition)
    converted: Json = convert(schema)
    return converted


def _as_3_0(node: Json) -> Json:
    if node.get("type") == "null":
        node |= {"type": "string", "nullable": True, "enum": [None]}
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if "prefixItems" in node:
        node["items"] = {"anyOf": node.pop("prefixItems")}
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if exclusive in node:
            node |= {bound: node[exclusive], exclusive: True}
    if examples := node.pop("examples", None):
        node["example"] = examples[0]
    if "$ref" in node and len(node) > 1:
        node["allOf"] = [{"$ref": node.pop("$ref")}]
    choices = node.get("anyOf", ())
    real = [choice for choice in choices if choice.get("enum") != [None]]
    if len(choices) == 2 and len(real) == 1 and "type" in real[0] and "enum" not in real[0]:
        del node["anyOf"]
        node |= {**real[0], "nullable": True}
    return {key: value for key, value in node.items() if key not in _NOT_IN_3_0}
