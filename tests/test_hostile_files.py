"""Whatever a matrix, a report or a JSON file holds, it is read or refused with our own error, at once."""

import copy
import io
import json
import os
import time
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mla_dispatch as md
from mla_dispatch.cli import main
from mla_dispatch.cli.doctor.recording import Recording
from mla_dispatch.errors import ConfigError, MatrixError
from mla_dispatch.matrix.explain import explain
from mla_dispatch.matrix.loading import load_matrix, parse_matrix
from mla_dispatch.matrix.support import support_page
from tests.matrix.test_choose import decided
from tests.release.frozen import ENVIRONMENT, leaves, read

MATRICES = [
    (Path(__file__).parent / "matrix" / name).read_text() for name in ("small_version1.yaml", "small_matrix.yaml")
]
EXAMPLES = int(os.environ.get("MLA_DISPATCH_TEST_EXAMPLES", 60))
seeded = settings(
    max_examples=EXAMPLES, deadline=None, derandomize=True, database=None, suppress_health_check=HealthCheck
)
ODD = [
    None,
    True,
    0,
    -1,
    1,
    90,
    2**31,
    10**400,
    1e308,
    0.5,
    float("nan"),
    "",
    "\x1b[2J",
    "\0",
    "9" * 5000,
    "[red]",
    "pip install '",
]
VALUES = st.recursive(
    st.sampled_from(ODD),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["in", "id", "\x1b"]), inner, max_size=2)
    ),
    max_leaves=3,
)
SYNTAX = [
    "&a ",
    "*a",
    "<<: ",
    "!!int ",
    "!!bool ",
    "!!set ",
    "!!binary ",
    "!!timestamp ",
    "? ",
    "[",
    "{",
    "}",
    ": ",
    "- ",
    "\n",
    "'",
    "\t",
]


def at_once(error, cause, read, *arguments):
    started = time.process_time()
    with pytest.raises(error, match=cause):
        read(*arguments)
    assert time.process_time() - started < 2


def aliases(nest):
    levels = [f"x{n}: &x{n} {nest(', '.join([f'*x{n - 1}'] * 10))}" for n in range(1, 10)]
    return "\n".join(["version: 1", "x0: &x0 {a: b}", *levels, "cache_formats: {auto: *x9}"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (aliases("[{}]".format), "aliases are written out"),
        (aliases("{{<<: [{}]}}".format), "aliases are written out"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 50_000}]", "aliases are written out"),
        ("[" * 500, "nested more than"),
        ("version: !!bool maybe", "not valid YAML"),
        ("version: 2\n" + "".join(f"k{n}: 0\n" for n in range(5000)), "unknown key 'k0'"),
    ],
    ids=["aliases", "merges", "long alias", "deep", "tag", "many keys"],
)
def test_a_matrix_that_would_take_long_is_refused_at_once(text, cause):
    at_once(MatrixError, cause, parse_matrix, text.encode(), "m.yaml")


@pytest.mark.parametrize("text", ["```" + "a" * 200_000, "[" * 200_000, "9" * 200_000], ids=["fence", "deep", "digits"])
def test_json_that_would_take_long_is_refused_at_once(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    at_once(ConfigError, "not valid JSON", md.ModelSpec.from_config, tmp_path)
    at_once(ConfigError, "not valid JSON", md.Environment.from_json, text)


@pytest.mark.parametrize("read", [load_matrix, md.ModelSpec.from_config])
def test_a_path_that_is_no_ordinary_file_is_refused_at_once(tmp_path, read):
    os.mkfifo(tmp_path / "pipe")
    at_once(ConfigError, "larger than", read, "/dev/zero")
    at_once(ConfigError, "null byte", read, "a\0b")
    at_once(ConfigError, "too long", read, "a" * 5000)
    at_once(ConfigError, "is empty|is not a capability matrix", read, tmp_path / "pipe")


def test_a_nul_in_a_users_name_is_refused():
    at_once(ConfigError, "null byte", load_matrix, "~a\0b")


@st.composite
def damaged(draw, document):
    """With one or two values, at any depth, replaced or removed."""
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 2))):
        paths = list(dict.fromkeys(path[:n] for path in leaves(document) for n in range(1, len(path) + 1)))
        *steps, last = draw(st.sampled_from(paths))
        parent = document
        for step in steps:
            parent = parent[step]
        parent[last] = draw(VALUES)
        if draw(st.integers(0, 4)) == 4:
            del parent[last]
    return document


def use_matrix(text):
    try:
        matrix = parse_matrix(text.encode(), "m.yaml")
        printed = support_page(matrix) + explain(decided(matrix=matrix))
    except MatrixError as error:
        printed = str(error)
    assert printed.replace("\n", "").isprintable()


@seeded
@given(st.one_of(damaged(yaml.safe_load(text)) for text in MATRICES))
def test_a_matrix_with_any_values(document):
    use_matrix(yaml.dump(document, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper)))


@seeded
@given(
    st.sampled_from(MATRICES), st.lists(st.tuples(st.integers(0, 400), st.sampled_from(SYNTAX)), min_size=1, max_size=3)
)
def test_a_matrix_with_any_syntax(text, insertions):
    words = text.split(" ")
    for position, syntax in insertions:
        words[position * len(words) // 401] = syntax + words[position * len(words) // 401]
    use_matrix(" ".join(words))


@pytest.fixture(scope="module")
def reports():
    """What --env reads of the release's report, and of one on a model with several kinds of layer."""
    with redirect_stdout(io.StringIO()) as printed:
        main(["doctor", "--env", str(ENVIRONMENT), "--model", "deepseek-v4-flash", "--memory", "1G", "--json"])
    question = json.loads(printed.getvalue())["question"]
    question["kinds"] = [kind | {"layers": kind["layers"][:1]} for kind in question["kinds"]]
    released = {key: value for key, value in read("report.json").items() if key in ("version", *Recording.model_fields)}
    return released, {"environment": {"gpu": released["environment"]["gpu"]}, "question": question}


@seeded
@given(st.data())
def test_a_report_with_any_values(tmp_path, capfd, reports, data):
    (tmp_path / "report.json").write_text(json.dumps(data.draw(st.one_of(map(damaged, reports)))))
    for form in ([], ["--json"]):
        assert main(["doctor", "--env", str(tmp_path / "report.json"), *form]) in (0, 1, 2)
    assert "".join(capfd.readouterr()).replace("\n", "").isprintable()
