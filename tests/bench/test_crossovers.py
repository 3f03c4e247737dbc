import pytest

from mla_dispatch.bench import crossovers


def test_bands_end_between_the_measured_counts():
    winners = [(1, "a"), (2, "b"), (16, "b"), (32, "a"), (48, "a")]
    assert crossovers.bands_of(winners) == [(1, "a"), (22, "b"), (48, "a")]


@pytest.mark.parametrize(
    ("route", "counts"),
    [
        ("attend", [1, 2, 4, 8, 10]),
        ("scores", [1, 2, 4, 8, 10]),
        ("scores.speculative", [3, 6, 9]),
        ("scores.ragged", [1, 2, 4, 6]),
    ],
)
def test_each_cell_has_the_token_count_that_it_is_filed_under(route, counts):
    cells = crossovers.cells_for(route, max_tokens=10, context=6, next_n=3)
    assert list(cells) == counts
    assert [cell.size("requests") * cell.size("tokens", cell.size("next_n")) for cell in cells.values()] == counts


def test_large_batches_are_measured_as_prompts():
    assert max(crossovers.cells_for("scores", 4096, 8192, 2)) == crossovers.MOST_REQUESTS
    assert crossovers.cells_for("top_k", 4096, 8192, 2)[4096].suite == "prefill"
