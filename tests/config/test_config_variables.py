import pytest

MODEL = "models:\n  m:\n    backends: [gpu]\n"


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("${SET}", "a"),
        ("x${SET}y${SET}", "xaya"),
        ("${SET:-b}", "a"),
        ("${UNSET:-http://b:1}", "http://b:1"),
        ("${EMPTY:-b}", "b"),
        ("$${SET}", "${SET}"),
        ("costs $5 or US$", "costs $5 or US$"),
        ("${ODD}", "${SET} $$ #: [\n"),
        ("${DIGITS}", "007"),
        ("${UNSET:-}", None),
    ],
)
def test_substitution(load, written, value):
    environment = {"SET": "a", "EMPTY": "", "ODD": "${SET} $$ #: [\n", "DIGITS": "007"}
    config = load(f"{MODEL}    system_prompt: {written}  # ${{IN_A_COMMENT}}\n", **environment)
    assert config.models["m"].system_prompt == value


def test_a_variable_takes_the_type_of_its_setting(load):
    config = load(
        MODEL + '    defaults:\n      seed: "${N}"\n      own: ${N}\n      flag: ${NO}\n'
        'server: {port: "${N}", heartbeat: "${N}s", workers: "${UNSET:-}"}\n'
        'log: {requests: "${NO}"}\n',
        N="81",
        NO="false",
    )
    assert (config.server.port, config.server.heartbeat, config.server.workers) == (81, 81, 1)
    assert config.log.requests is False
    assert config.models["m"].defaults == {"seed": 81, "own": 81, "flag": False}


def test_a_secret_loses_the_line_end_that_it_was_stored_with(load):
    config = load(MODEL + 'keys: [{name: a, key: "${KEY}"}]', KEY="secret\r\n")
    assert config.keys[0].key.get_secret_value() == "secret"


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("${TEAM_KEY}", "TEAM_KEY is not set; did you mean `TEAM_A_KEY`?"),
        ("${OTHER}", "OTHER is not set; set it, or give a default"),
        ("$TEAM_A_KEY", "a variable needs braces"),
        ("${TEAM_A_KEY", "expected ${NAME} or ${NAME:-default}"),
        ("${OTHER:?needed}", "expected ${NAME} or ${NAME:-default}"),
        ("${OTHER:-${TEAM_A_KEY}}", "expected ${NAME} or ${NAME:-default}"),
        ("${OTHER:-}", "the secret is missing or empty"),
    ],
)
def test_a_key_never_becomes_a_guessable_text(report, written, message):
    (line,) = report(f"{MODEL}keys:\n- name: a\n  key: {written}\n", TEAM_A_KEY="secret")
    assert line.startswith("6: keys[0].key: ") and message in line


@pytest.mark.parametrize("keys", ["${UNSET:-}", '[{name: a, key: b, models: "${UNSET:-}"}]'])
def test_an_empty_variable_opens_nothing(report, keys):
    (line,) = report(f"{MODEL}keys: {keys}\n")
    assert "expected a list" in line
