from pathlib import Path
from typing import get_args

import pytest

from mla_dispatch import ModelSpec
from mla_dispatch.errors import MatrixError
from mla_dispatch.matrix.consistency import CHOICES
from mla_dispatch.matrix.loading import default_path, load_matrix, parse_matrix
from mla_dispatch.matrix.schema import FactName
from mla_dispatch.problem import Problem

FILE = Path(__file__).with_name("small_version1.yaml")
TEXT = FILE.read_text()
TEXT_2 = FILE.with_name("small_matrix.yaml").read_text()


def refusal(text):
    with pytest.raises(MatrixError) as caught:
        parse_matrix(text if isinstance(text, bytes) else text.encode(), "m.yaml")
    return str(caught.value)


MISTAKES = [
    ("fastest_when:", "fastest_wen:", "rule wide: fastest_wen: unknown key 'fastest_wen'; did you mean fastest_when?"),
    ("features:", "flags:", "rule wide: needs.flags: unknown key 'flags'; use one of symbols, features"),
    ("{multiple_of: 16}", "{equals: 16}", "rule wide: when.num_heads.equals: unknown key 'equals'; use one of in, min"),
    ("{multiple_of: 16}", "{one_of: [16]}", "rule wide: when.num_heads.one_of: unknown key"),
    ("num_heads: {mul", "num_head: {mul", "rule wide: when.num_head: unknown fact 'num_head'; did you mean num_heads?"),
    ("why: Portable.", "sm: [100]\n      why: x", "rule narrow: sm: duplicate key, first given on line 63"),
    ("{max: 1024}", "{max: 1024, max: 8}", "rule narrow: when.tokens.max: duplicate key"),
    ("id: narrow", "id: wide", "rule wide: id: duplicate id, also used under attend"),
    ("id: narrow", "id: slow-write", "rule slow-write: id: duplicate id, also used under write"),
    ("triton.attend", "triton.atend", "rule narrow: kernel: unknown attend kernel 'triton.atend'; did you mean"),
    ("triton.attend", "triton.write", "rule narrow: kernel: unknown attend kernel 'triton.write'"),
    ("  top_k:", "  topk:", "ops.topk: unknown op 'topk'; did you mean top_k?"),
    ("[fp8_ds_mla]", "[fp8]", "rule wide: when.cache_format: unknown value 'fp8'; use one of fp8_ds_mla"),
    ("{in: [fp8_ds_mla]}", "{min: 1}", "rule wide: when.cache_format: is not a number"),
    ("{in: [fp8_ds_mla]}", "fp8_ds_mla", "rule wide: when.cache_format: must be a condition such as"),
    ("{in: [fp8_ds_mla]}", "{in: bf16}", "rule wide: when.cache_format.in: must be a list"),
    ("{in: [fp8_ds_mla]}", "{in: []}", "rule wide: when.cache_format: the condition is empty"),
    ("{in: [false]}", "{in: [0]}", "rule narrow: when.deterministic: unknown value 0; use one of false, true"),
    ("[decode, spec", "[prefill, spec", "rule paged-scores: when.batch: unknown value 'prefill'"),
    ("tokens: {min: 9}", "batch: {in: [ragged]}", "rule wide: when.batch: attend is routed alike"),
    ("{multiple_of: 16}", "{}", "rule wide: when.num_heads: the condition is empty"),
    ("{multiple_of: 16}", "{in: ['16']}", "rule wide: when.num_heads: is a count, and '16' is not one"),
    ("{multiple_of: 16}", "{in: [true]}", "rule wide: when.num_heads: is a count, and True is not one"),
    ("{multiple_of: 16}", "{in: [1.5]}", "rule wide: when.num_heads.in.0: must be a whole number, a name"),
    ("{multiple_of: 16}", "{multiple_of: 0}", "rule wide: when.num_heads.multiple_of: must be greater than 0"),
    ("{multiple_of: 16}", "{min: 64, max: 8}", "rule wide: when.num_heads: min 64 is above max 8"),
    ("{max: 1024}", "{max: lots}", "rule narrow: when.tokens.max: must be a whole number, got 'lots'"),
    ("{max: 1024}", "{max: -1}", "rule narrow: when.tokens: is a count, and -1 is not one"),
    ("{max: 1024}", "{max: 010}", "rule narrow: when.tokens.max: YAML does not read 010 as a decimal number"),
    ("{max: 1024}", "{multiple_of: 8}", "rule narrow: when.tokens: takes only `min` and `max`"),
    ("{min: 129}", "{in: [129]}", "rule wide: fastest_when.1.tokens: takes only `min` and `max`"),
    ('cuda: "12.9"', "cuda: 12.10", "rule wide: needs.cuda: must be text, in quotes if it looks like a number"),
    ('nvcc: "12.8"', 'nvcc: ">=12.8"', "rule wide: needs.nvcc: '>=12.8' is not a version"),
    ('"==13.1.0"', '"13.1.0"', "known_bad entry cuda-bindings: versions: '13.1.0' is not a version specifier"),
    ('"<2.12"', '"old"', "known_bad entry cuda-bindings: torch: 'old' is not a version specifier"),
    ("sm: [90]\n      needs", "sm: [9]\n      needs", "rule wide: sm: 9 is not an SM version"),
    ("sm: [90]\n      needs", "sm: 90\n      needs", "rule wide: sm: must be a list"),
    ("sm: [90]\n      needs", "min_sm: 80\n      sm: [90]\n      needs", "rule wide: min_sm: has no effect"),
    ("{90: ran}", "{90: tested}", "rule wide: checked.90: must be 'ran', 'compiled', 'contract' or 'unchecked'"),
    ("{90: ran}", "{90: ran, 100: ran}", "rule wide: checked: SM100 is not among the GPUs that the rule runs on"),
    ("cpu: interpreter", "cpu: always", "rule narrow: cpu: always is only for torch kernels"),
    ("auto: bf16", "auto: fp16", "cache_formats.auto: unknown format 'fp16'"),
    ("{120: fp8_ds_mla}", "{120: fp8}", "cache_formats.auto_by_sm.120: unknown format 'fp8'"),
    ("fp4: fp4", "fp4: bf16", "cache_formats.index_aliases.fp4: unknown format 'bf16'"),
    ("{fp8: fp8_ds_mla", "{FP8: fp8_ds_mla", "cache_formats.aliases.FP8: would never match; write it as fp8"),
    ("known_bad:", "known-bad:", "known-bad: unknown key 'known-bad'; did you mean known_bad?"),
    ("[fp8_ds_mla]", "[fp8_v4]", "rule wide: when.cache_format: fp8_v4 needs a version 2 matrix"),
    ("[decode, spec", "[candidates, spec", "rule paged-scores: when.batch: candidates needs a version 2 matrix"),
    ("{tokens: {min: 129}}", "{window: {min: 1}}", "rule wide: fastest_when.1.window: window needs a version 2 matrix"),
    ("version: 1", "version: 0", "version: must be greater than 0"),
]


MISTAKES_2 = [
    ("formerly:", "formally:", "rule narrow: formally: unknown key 'formally'; use one of id, formerly, code, takes"),
    ("triton.attend", "triton.atend", "rule narrow: code: unknown attend kernel 'triton.atend'; did you mean"),
    ("triton.attend", "triton.write", "rule narrow: code: unknown attend kernel 'triton.write'"),
    ("[bf16, fp8_ds_mla]", "[bf16, fp8]", "rule narrow: takes.cache_format: unknown value 'fp8'"),
    ("{index_format: [fp8], batch", "{batch", "rule paged-scores: takes.index_format: is missing; list any of fp8"),
    ("arbitrary_scales", "arbitary_scales", "rule wide: features: unknown attend feature 'arbitary_scales'; did you"),
    ("120: compiled", "89: compiled", "rule narrow: checked: there is no list under architectures.sm89"),
    ("- narrow", "- narow", "architectures.sm90.attend.2: unknown attend kernel 'narow'; did you mean narrow?"),
    ("wide, when:", "wide, if:", "architectures.sm90.attend.1.if: unknown key 'if'; use one of kernel, when"),
    ("{min: 129}", "[129]", "architectures.sm90.attend.1.when.tokens: takes only `min` and `max`"),
    ("sm80+:", "ampere:", "architectures.ampere: is not an architecture"),
    ("cpu: *portable", "cpu: {write: []}", "architectures.cpu.scores: is missing"),
    ("cpu: *portable", "cpu: {<<: *portable, attend: [wide]}", "architectures.cpu.attend.0: only torch and triton"),
]


@pytest.mark.parametrize(
    ("text", "good", "bad", "message"),
    [pytest.param(text, *row, id=row[1]) for text, rows in ((TEXT, MISTAKES), (TEXT_2, MISTAKES_2)) for row in rows],
)
def test_a_mistake_is_named_with_its_rule_and_line(text, good, bad, message):
    line = text[: text.rindex(good)].count("\n") + 1
    assert f"m.yaml:{line}: {message}" in refusal(bad.join(text.rsplit(good, 1)))


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("      why: Portable.\n", "rule narrow: why: is missing"),
        ("id: narrow\n      ", "rule number 2 of attend: id: is missing"),
        ("  top_k:\n    - {<<: *last-resort, id: slow-top-k, kernel: torch.top_k}\n", "the op top_k has no rules"),
        ("version: 1\n", "version: is missing"),
    ],
)
def test_what_is_missing_is_named(removed, message):
    assert message in refusal(TEXT.replace(removed, ""))


def test_all_mistakes_are_reported_at_once():
    message = refusal(TEXT.replace("triton.attend", "nope").replace("auto: bf16", "auto: nope"))
    assert [line.split(":")[1] for line in message.splitlines()] == ["8", "62"]


def test_a_newer_file_asks_for_an_upgrade_whatever_else_it_holds():
    assert refusal("version: 3\nnovelty: true").endswith("reads up to version 2; upgrade mla-dispatch")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "is not a capability matrix"),
        (b"- a list", "is not a capability matrix"),
        (b"version: 1\nops: [unclosed", "not valid YAML"),
        (b"version: 1\n\tops: {}", "m.yaml:2: not valid YAML"),
        (b"version: 1\n\tops: {}", r"in '\tops: {}'"),
        (b"version: 1\n---\nversion: 1", "single document"),
        (b"version: 2026-13-45", "put that value in quotes"),
        (b"version: !!python/name:os.getcwd", "not valid YAML"),
        (b"version: 1\nops: &loop {write: [*loop]}", "rule number 1 of write"),
        (b"version: 1\nops: {write: [7]}", "rule number 1 of write: must be a mapping"),
        (b"version: 1\n3: 4", "m.yaml:2: 3: "),
        ("why: café".encode("latin-1"), "not UTF-8 text"),
    ],
)
def test_a_file_that_is_no_matrix_is_refused(text, message):
    assert message in refusal(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding):
    assert parse_matrix(TEXT.replace("\n", "\r\n").encode(encoding), "m.yaml") == load_matrix(FILE)


def test_the_argument_beats_the_variable_which_beats_the_shipped_file(monkeypatch):
    shipped = load_matrix()
    monkeypatch.setenv("MLA_DISPATCH_MATRIX", str(FILE))
    assert load_matrix().rules("attend")[0].id == "wide"
    assert load_matrix(default_path()) == shipped


def test_an_edited_file_is_read_again(tmp_path):
    file = tmp_path / "m.yaml"
    for name in ("first", "other"):
        file.write_text(TEXT.replace("id: wide", f"id: {name}"))
        assert load_matrix(file).rules("attend")[0].id == name


def test_a_missing_file_says_where_its_name_came_from(monkeypatch, tmp_path):
    monkeypatch.setenv("MLA_DISPATCH_MATRIX", str(tmp_path / "gone.yaml"))
    with pytest.raises(MatrixError, match=r"gone.yaml \(from MLA_DISPATCH_MATRIX\): No such file"):
        load_matrix()


def test_the_schema_knows_every_fact_and_its_type():
    facts = Problem(ModelSpec(16, 64, 2048, 0.1), "bf16").facts() | {
        "batch": "decode",
        "tokens": 1,
        "batch_invariant": False,
    }
    assert set(facts) == set(get_args(FactName))
    assert set(CHOICES) == {name for name, value in facts.items() if type(value) is not int}
