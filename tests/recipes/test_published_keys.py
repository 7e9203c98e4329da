"""The published results stay valid under the current recipes."""

from pathlib import Path

from wudabench.recipes.loader import hash_json
from wudabench.recipes.tables import list_built_in_tables
from wudabench.store import read_results

ARCHIVE = Path(__file__).parents[2] / "reports/runs.jsonl.gz"


def test_recipes_still_produce_every_published_key():
    results = read_results(ARCHIVE)
    definitions = set()
    for profile in {result.profile for result in results}:
        seeds = sorted({result.seed for result in results if result.profile == profile})
        for table in list_built_in_tables(profile):
            definitions |= {run.definition for run in table.runs(profile, seeds, {})}
    stale_methods = {
        result.method
        for result in results
        if result.definition not in definitions
        or result.key != hash_json([result.definition, result.fingerprint])
    }
    assert not stale_methods
