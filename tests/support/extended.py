"""Marks the tests that only `make test-all` runs, so that `make test` stays under ten minutes."""

import pytest

# Each is the start of a test's id, below tests/.
EXTENDED = (
    # Old harnesses and releases, the patch series and the transcripts
    "versions/",
    "upgrade/test_released_keys.py",
    "maintainers/",
    "docs/test_first_steps.py",
    "docs/test_guides.py",
    # Cases that are repeated for every harness, client or guard
    "adapters/contract/test_built_in_backends.py",
    "adapters/contract/test_dollars.py",
    "adapters/contract/test_field_reports.py",
    "adapters/contract/test_no_evidence.py",
    "adapters/contract/test_samples.py",
    "adapters/contract/test_snapshots.py",
    "owner/http/test_clients.py::test_a_reply_that_is_not_a_whole_answer",
    "owner/http/test_decisions.py::test_a_run_that_went_on",
    "owner/http/test_guards.py",
    # Tests that start many processes, or a server program
    "adapters/inspect_ai/test_command_line.py::"
    "test_five_epochs_give_five_answers_and_eight_cost_three_more[lighteval]",
    "adapters/lighteval/test_benchmarks.py::test_gsm8k",
    "adapters/lighteval/test_command_line.py::test_a_moved",
    "adapters/lighteval/test_ranks.py",
    "adapters/lm_eval/test_ranks.py",
    "hooks/test_environments.py",
    "identity/test_disclosures.py",
    "identity/test_processes.py",
    "identity/test_real_servers.py",
    "leaks/test_parallel.py::test_a_ray_cluster",
    "leaks/test_real_cases.py",
    "leaks/test_scale.py",
    "legacy/test_examples.py",
    "owner/http/test_beside_adapters.py",
    "owner/http/test_commands.py",
    "owner/test_processes.py",
    "runs/test_browser.py",
    "runs/test_reviewing.py",
    "store/test_damage.py",
    "store/test_growth.py",
    "store/test_s3.py",
    "test_odd_input.py",
)


def mark(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(EXTENDED):
            item.add_marker(pytest.mark.extended)
