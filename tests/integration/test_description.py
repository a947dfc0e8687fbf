"""`/openapi.json` as a generator of clients reads it."""

import json
import re

import pytest
from fastapi.openapi.models import OpenAPI

from kvindex.app.bodies import IDS_SCHEMA
from tests.support.service import ThreadService
from tests.support.wire import PROMPT, stored

OPERATION_IDS = """
    score explain route claim release tokenize detokenize feedback list_pods follow_pod describe_model
    forget_pod snapshot healthz readyz metrics overview llmd_score_completions llmd_score_chat_completions
    dynamo_query dynamo_register dynamo_unregister dynamo_workers dynamo_health dynamo_query_by_hash
    dynamo_dump dynamo_peers dynamo_register_peer dynamo_deregister_peer dynamo_reopen_logs
"""


@pytest.fixture(scope="module")
def keyed():
    with ThreadService("--api-key=a-key") as service:
        yield service


def operations(service):
    paths = service.http.get("/openapi.json").json()["paths"]
    return [operation for path in paths.values() for operation in path.values()]


def test_each_operation_keeps_its_id(keyed):
    assert sorted(each["operationId"] for each in operations(keyed)) == sorted(OPERATION_IDS.split())


def test_the_description_is_well_formed_and_whole(keyed):
    text = keyed.http.get("/openapi.json").text
    components = OpenAPI.model_validate(json.loads(text)).components
    assert set(re.findall(r'"#/components/schemas/(\w+)"', text)) <= components.schemas.keys()
    assert components.securitySchemes["key"].scheme == "bearer"


@pytest.mark.parametrize(("name", "wanted"), [("keyed", [{"key": []}]), ("service", [{"key": []}, {}])])
def test_all_but_the_probes_take_the_key_which_is_optional_if_there_is_none(request, name, wanted):
    security = {each["operationId"]: each["security"] for each in operations(request.getfixturevalue(name))}
    assert security == dict.fromkeys(OPERATION_IDS.split(), wanted) | {"healthz": [], "readyz": []}


def test_the_examples_take_the_fleets_names_and_nothing_of_its_prompts(keyed):
    before = keyed.http.get("/openapi.json").text
    keyed.wait_for_pod("a-pod", last_seq=keyed.publisher("kv@a-pod@org/model").publish([stored()]))
    keyed.score(token_ids=PROMPT)
    after = keyed.http.get("/openapi.json").text
    assert after == before.replace('"MODEL"', '"org/model"').replace('"POD"', '"a-pod"')
    assert after != before


@pytest.mark.parametrize("field", ["prompt", "input"])
def test_a_prompt_may_be_ids_or_a_batch_of_them(keyed, field):
    fields = keyed.http.get("/openapi.json").json()["components"]["schemas"]["ScoreBody"]["properties"]
    assert IDS_SCHEMA in fields[field]["anyOf"]
    assert {"type": "array", "items": IDS_SCHEMA} in fields[field]["anyOf"]
