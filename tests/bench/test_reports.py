import json

import pytest

from mla_dispatch.bench.comparisons import slow_choices, standings
from mla_dispatch.bench.results import Report, merge
from mla_dispatch.bench.tables import to_markdown
from mla_dispatch.errors import ConfigError
from tests.bench.samples import attend, report, result


def test_a_speed_is_against_the_fastest_peer_and_the_mean_is_geometric():
    rows = standings(report(attend(1, {"bare-a": 90, "bare-b": 80, "ours": 10}), attend(8, {"bare-a": 5, "ours": 10})))
    assert rows[0][2:] == ("2", "2.00x", "0.50x")


def test_a_wrong_answer_shows_as_a_missing_cell():
    rows = standings(report(attend(1, {"bare": 100, "ours": 10}), attend(8, {"bare": 9, "ours": None})))
    assert rows[0].cells == "1 of 2"


def test_the_plan_is_judged_by_its_choice_and_not_by_its_best_rule():
    rows = standings(report(attend(1, {"bare": 30, "ours": 20, "other": 10}, alone="other")))
    assert [(row.what, row.against, row.mean) for row in rows] == [
        ("attend, fp8, 16 heads", "the fastest peer", "1.50x"),
        ("the same, alone", "the fastest peer", "3.00x"),
        ("the plan's choice", "the fastest rule", "0.50x"),
    ]


def test_another_cards_kernels_are_held_against_our_own_and_not_the_vendors():
    shape, times = {"heads": 8, "requests": 1, "context": 8}, {"plan": 5, "ours": 10, "plan-as-sm80": 20}
    rows = standings(report(result("step", shape, times, chosen="plan")))
    assert [(row.what, row.mean) for row in rows] == [("step, as SM80", "0.50x")]


def test_a_slow_choice_is_listed_with_its_better():
    near, far = attend(1, {"ours": 20.8, "other": 20}), attend(8, {"bare": 1, "ours": 20, "other": 10})
    assert slow_choices(report(near, far)) == [["attend cache=fp8 heads=16 tokens=8", "ours", "other", "2.00x"]]


def test_without_a_peer_no_speed_is_claimed():
    assert [row.against for row in standings(report(attend(1, {"ours": 20})))] == ["the fastest rule"]


def test_markdown_marks_the_choice_and_keeps_losses():
    text = to_markdown(report(attend(128, {"bare": 1000, "ours": 2000}), attend(8, {"bare": 30, "ours": None})))
    assert "| tokens | 8 | 128 |" in text
    assert "| ours | **wrong** | **2,000** |" in text
    assert "| speed against the peer |  | 0.50x |" in text


def test_merging_replaces_whole_cells():
    first = report(attend(1, {"bare": 5, "ours": 4}), attend(8, {"ours": 9}))
    merged = merge([first, report(attend(1, {"ours": 3}))])
    assert [(entry.peer, entry.time_of("ours")) for entry in merged.results] == [(None, 3), (None, 9)]


def test_results_of_two_devices_are_not_merged():
    with pytest.raises(ConfigError, match="different devices"):
        merge([report(), report(gpu="Another")])


def test_a_report_round_trips(tmp_path):
    saved = report(attend(1, {"bare": 5, "ours": None}))
    saved.save(tmp_path / "r.json")
    assert Report.load(tmp_path / "r.json") == saved


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: "{", "cannot read"),
        (lambda stored: "[]", "version None"),
        (lambda stored: json.dumps({**stored, "version": 2}), "version 2"),
        (lambda stored: json.dumps({"version": 1}), "does not hold results"),
        (lambda stored: json.dumps(stored).replace('"attend"', '"other"'), "does not hold results"),
        (lambda stored: json.dumps(stored).replace('"tokens"', '"rows"'), "does not hold results"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, change, message):
    path = tmp_path / "r.json"
    path.write_text(change(report(attend(1, {"ours": 1})).model_dump(mode="json")))
    with pytest.raises(ConfigError, match=message):
        Report.load(path)


def test_the_plot_draws_speeds_and_times(tmp_path):
    plot = pytest.importorskip("mla_dispatch.bench.plot", reason="needs matplotlib")
    top_k = result("top_k", {"requests": 1, "context": 8192}, {"bare": 8, "ours": 4})
    assert plot.draw(report(top_k, attend(1, {"bare": 5, "ours": None})), tmp_path / "p.png")
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert not plot.draw(report(), tmp_path / "none.png")
