import argparse

import pytest

from kvindex.app.cli.config import add_setting_flags, gather_settings, read_keywords
from kvindex.app.settings import Settings
from kvindex.errors import SettingError
from kvindex.indexer.ingest.sources import Bind, Connect
from kvindex.indexer.settings import ModelSettings
from tests.support.recorded import ROOT


@pytest.fixture
def gather(tmp_path):
    def gather(flags="", file="", **environment):
        (tmp_path / "k.toml").write_bytes(file if isinstance(file, bytes) else file.encode())
        parser = argparse.ArgumentParser()
        add_setting_flags(parser)
        return gather_settings(
            parser.parse_args(flags.split()), {"KVINDEX_CONFIG": str(tmp_path / "k.toml"), **environment}
        )

    return gather


def test_a_flag_beats_a_variable_which_beats_the_file(gather):
    file = "port = 1\nmax-blocks = 1\nmax_streams = 1"
    settings = gather("--port 3", file, KVINDEX_PORT="2", KVINDEX_MAX_BLOCKS="2")
    assert (settings.port, settings.max_blocks, settings.max_streams, settings.host) == (3, 2, 1, "127.0.0.1")


@pytest.mark.parametrize(
    "source",
    [
        {"flags": "--alias a=m --alias b=m"},
        {"KVINDEX_ALIAS": "a=m  'b=m'"},
        {"KVINDEX_ALIAS": '["a=m", "b=m"]'},
        {"file": 'alias = ["a=m", "b=m"]'},
        {"file": '\ufeffversion = 1\r\n[alias]\r\na = "m"\r\nb = "m"'},
    ],
)
def test_a_repeatable_setting_has_several_spellings(gather, source):
    assert gather(**source).for_index().aliases == {"a": "m", "b": "m"}


def test_model_settings_reach_the_index_and_the_tokenizer_under_the_real_name(gather):
    file = 'alias = "short=org/m:v1"\n[model-setting.short]\neagle_drop = true\nadd_bos_token = false'
    settings = gather(file=file)
    assert settings.for_index().of_model("org/m:v1") == ModelSettings(eagle_drop=True)
    assert settings.for_tokenizers().of_model("org/m:v1").add_bos_token is False


PORT_VARIABLES = [f"KVINDEX_{name.upper()}" for name in Settings.model_fields if name.endswith("port")]


@pytest.mark.parametrize("link", ["tcp://10.96.0.7:8080", "udp://10.96.0.7:53", "tcp://[fd00:10::7]:8080"])
def test_the_variables_that_kubernetes_sets_for_services_are_no_settings(gather, link):
    links = dict.fromkeys([*PORT_VARIABLES, "KVINDEX_PORT_8080_TCP"], link)
    others = {"KVINDEX_SERVICE_HOST": "10.96.0.7", "KVINDEX_SERVICE_PORT": "80"}
    assert gather(file="port = 1", **links, **others) == Settings(port=1)


@pytest.mark.parametrize("variable", PORT_VARIABLES)
@pytest.mark.parametrize(
    "text",
    ["80a", "tcp://*:5657", "tcp://0.0.0.0:5657", "tcp://127.0.0.1:80", "tcp://cafe:80", "10.96.0.7:80"],
)
def test_a_mistyped_port_is_not_taken_for_a_service(gather, variable, text):
    with pytest.raises(SettingError, match=f"{variable} cannot be"):
        gather(**{variable: text})


def test_an_endpoint_that_looks_like_a_service_is_still_a_setting(gather):
    assert gather(KVINDEX_CONNECT="tcp://10.96.0.7:5557").connect == ("tcp://10.96.0.7:5557",)


def test_a_choice_may_be_in_any_case(gather):
    assert gather("--log-format JSON", KVINDEX_LOG_LEVEL="INFO").log_level == "info"


def test_a_count_may_have_an_exponent(gather):
    assert gather("--max-blocks 2.5e6").max_blocks == 2_500_000


def test_a_flag_makes_up_for_an_empty_variable(gather):
    assert gather("--api-key k", KVINDEX_API_KEY="").api_key == ("k",)


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ({"flags": "--api-key a --api-key b"}, ("a", "b")),
        ({"KVINDEX_API_KEY": '[\n  "a",\n  "b"\n]\n'}, ("a", "b")),
        ({"file": 'api-key = ["a", "b"]'}, ("a", "b")),
        ({"file": 'api-key = "a"'}, ("a",)),
        *(({"KVINDEX_API_KEY": key}, (key,)) for key in ("a,b", "'a", '"a"', "a\\b", "[a]", "[1]", "#a")),
    ],
)
def test_several_keys_are_a_list_and_anything_else_is_one_key(gather, source, keys):
    assert gather(**source).api_key == keys


@pytest.mark.parametrize("variable", ["KVINDEX_API_KEY", "KVINDEX_READ_KEY", "KVINDEX_SCORE_KEY"])
@pytest.mark.parametrize("text", ["", "[]", '[""]', '["secret", ""]', "secret other", '["secret", "b"'])
def test_keys_that_would_turn_the_guard_off_or_cannot_be_sent_are_refused_unquoted(gather, variable, text):
    with pytest.raises(SettingError, match=variable) as refused:
        gather(**{variable: text})
    assert "secret" not in str(refused.value)


def test_the_default_bind_gives_way_to_any_other_source(gather):
    assert gather().sources() == [Bind("tcp://127.0.0.1:5557")]
    assert gather("--connect tcp://h:1,pod=p,replay=tcp://h:2").sources() == [
        Connect("tcp://h:1", "tcp://h:2", "p")
    ]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"KVINDEX_PORT": "http://10.0.0.1:80"}, "KVINDEX_PORT"),
        ({"KVINDEX_LOG_LEVEL": "loud"}, "'debug', 'info', 'warning' or 'error'"),
        ({"file": 'api-key = ""'}, "api-key"),
        ({"KVINDEX_ALIAS": "'open"}, "KVINDEX_ALIAS"),
        ({"file": "prot = 1"}, "unknown key 'prot'"),
        ({"file": "port = 70000"}, "port in"),
        ({"file": "# port\n\nport = -1"}, "port in .*k.toml cannot be -1"),
        ({"file": "port = 1\r\n[aliases]"}, "k.toml has the unknown key 'aliases'"),
        ({"file": "port = 1\nhost = 'é'".encode("latin-1")}, "k.toml: it is not UTF-8"),
        ({"file": "max-blocks = true"}, "max-blocks in .* cannot be True"),
        ({"flags": "--max-blocks 1e-1"}, "--max-blocks"),
        ({"flags": "--forget-seconds nan"}, "--forget-seconds"),
        ({"file": 'api-key = "secret\\n"'}, "api-key in .* cannot be that"),
        ({"file": 'store = ["secret"]'}, "store in .* cannot be that"),
        ({"file": "version = 2"}, "version 2"),
        ({"flags": "--port redis://:secret@h"}, "--port"),
        ({"flags": "--port redis://:secret/a@h"}, "--port"),
        ({"flags": "--alias a"}, "NAME=VALUE"),
        ({"flags": "--alias a=b --alias b=c"}, "itself an alias"),
        ({"flags": "--lora a=b --lora a=c"}, "two values"),
        ({"flags": "--tier-weight cpu=nan"}, "between 0 and 1"),
        ({"flags": "--tier-weight cpu=much"}, "--tier-weight"),
        ({"flags": "--model-setting m:eagel_drop=true"}, "unknown key"),
        ({"flags": "--model-setting m:offload_chunk_tokens=0"}, "offload_chunk_tokens"),
        ({"flags": "--zmq-bind ipc://x,ranks=2"}, "ranks"),
        ({"flags": "--zmq-bind tcp://*:65535,ranks=2"}, "ranks"),
        ({"flags": "--connect tcp://*:5557"}, "wildcard"),
        ({"flags": "--connect tcp://h:1,name=x"}, "not an option"),
    ],
)
def test_a_bad_setting_names_itself(gather, source, cause):
    def use():
        settings = gather(**source)
        return settings.sources(), settings.for_index(), settings.for_tokenizers()

    with pytest.raises(SettingError, match=cause) as raised:
        use()
    assert "secret" not in str(raised.value)


def test_every_setting_is_documented():
    page = "".join((ROOT / "docs" / name).read_text() for name in ("configuration.md", "limits.md"))
    assert [name for name in Settings.model_fields if f"--{name.replace('_', '-')}" not in page] == []


def test_none_in_a_keywords_dict_means_not_given():
    given = read_keywords({"tokenizer": {"m": None}, "model_setting": {"m": {"chat_template": None}}})
    assert given.tokenizer == ()
    assert given.model_setting == ()
