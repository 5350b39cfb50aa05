import json

import pytest

from tests.rest.urls import Orders, Tickets

pytest.importorskip("drf_spectacular")

from drf_spectacular.drainage import GENERATOR_STATS
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.settings import patched_settings
from drf_spectacular.validation import validate_schema
from jsonschema import Draft202012Validator


@pytest.fixture
def generate(settings):
    settings.REST_FRAMEWORK = {"DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema"}

    def generate(version="3.1.0"):
        GENERATOR_STATS.reset()
        with patched_settings({"OAS_VERSION": version}):
            return SchemaGenerator().get_schema(public=True)

    return generate


def json_schema(part):
    return part["content"]["application/json"]["schema"]


@pytest.mark.parametrize("version", ["3.0.3", "3.1.0"])
def test_the_schema_is_valid_and_gives_no_warning(generate, version):
    schema = generate(version)
    assert not GENERATOR_STATS
    validate_schema(schema)
    for private in ("-secret", "hidden_hook", "bank_confirmed", "state_data", "x-statekit"):
        assert private not in json.dumps(schema)


def test_each_public_event_has_a_typed_operation(generate):
    paths = generate()["paths"]
    events = {path.split("/")[-2] for path in paths if path.startswith("/orders/{id}/events/")}
    assert events == {"checkout", "pay", "cancel", "hold", "ship", "deliver", "release"}
    ship = paths["/orders/{id}/events/ship/"]["post"]["requestBody"]
    assert ship["required"]
    assert json_schema(ship)["required"] == ["tracking"]
    bulk = json_schema(paths["/orders/events/ship/"]["post"]["requestBody"])
    assert bulk["properties"]["payload"] == json_schema(ship)
    assert not paths["/tickets/{code}/events/note%20add/"]["post"]["requestBody"]["required"]
    assert "state" in [parameter["name"] for parameter in paths["/orders/"]["get"]["parameters"]]


def test_a_projects_own_annotations_are_kept(generate, monkeypatch):
    from drf_spectacular.utils import extend_schema

    monkeypatch.setattr(
        Orders, "schema", extend_schema(tags=["Shop"])(type("V", (Orders,), {})).schema
    )
    paths = generate()["paths"]
    assert paths["/orders/{id}/events/ship/"]["post"]["tags"] == ["Shop"]


def test_responses_fit_the_schema(generate, api, ticket, monkeypatch):
    monkeypatch.setattr(Tickets, "history_payloads", True)
    schema = generate()
    for method, path, body in [
        ("post", "/tickets/{code}/events/quote/", {"amount": "1.50"}),
        ("post", "/tickets/{code}/events/quote/", {}),
        ("post", "/tickets/events/fixed/", {"ids": ["t", "u"]}),
        ("get", "/tickets/{code}/state/", None),
        ("get", "/tickets/{code}/history/", None),
        ("get", "/tickets/chart/", None),
    ]:
        response = getattr(api, method)(path.format(code="t"), body)
        described = schema["paths"][path][method]["responses"][str(response.status_code)]
        whole = {**json_schema(described), "components": schema["components"]}
        Draft202012Validator(whole).validate(response.json())
