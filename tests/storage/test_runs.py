import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from talweg.errors import InputError
from talweg.storage.runs import Event, RunLog, SaneDefinition, load_run
from talweg.storage.runs.file import SegmentWriter

SAMPLE = Path(__file__).parents[1] / "formats" / "run-v1"
pytestmark = pytest.mark.filterwarnings("error")


def write_losses(log, steps, loss):
    for step in steps:
        log.record_values(step, {"loss": loss})


def test_two_sources_merge_into_one_dataframe(tmp_path):
    averager, tracker = RunLog(tmp_path, "averager"), RunLog(tmp_path, "tracker")
    averager.record_event(0, "sample")
    tracker.record_values(1, {"loss": 0.1 + 0.2, "sharpness": float("nan")})
    averager.record_values(2, {"average_loss": 3.0})
    tracker.record_values(2, {"loss": 1e-300})
    run = load_run(tmp_path)
    expected = {"step": [1, 2], "loss": [0.1 + 0.2, 1e-300], "average_loss": [np.nan, 3.0]}
    pd.testing.assert_frame_equal(pd.DataFrame(run), pd.DataFrame(expected), check_exact=True)
    assert run.events == [Event(0, "sample", {})]
    assert [part.tolist() for part in run.series("average_loss")] == [[2], [3.0]]


def test_a_log_truncated_at_any_byte_opens_and_resumes(tmp_path):
    log = RunLog(tmp_path, "tracker")
    write_losses(log, [1], 1.5)
    position, file = log.get_position(), tmp_path / "run.jsonl"
    at_checkpoint = file.stat().st_size
    log.record_event(2, "diverged", reason=["é"])
    log.record_values(2, {"loss": 123.456, "other": 1.0})
    contents = file.read_bytes()
    for size in range(at_checkpoint, len(contents)):
        file.write_bytes(contents[:size])
        assert load_run(tmp_path)["loss"].tolist() in ([1.5], [1.5, 123.456])
        log.resume(position, 1)
        write_losses(log, [2], 7.0)
        run = load_run(tmp_path)
        assert (run["loss"].tolist(), run.events, "other" in run) == ([1.5, 7.0], [], False)
        assert file.read_bytes().startswith(contents[:size])


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 4)), min_size=1, max_size=6))
def test_the_log_is_the_history_of_the_checkpoint_last_resumed(tmp_path_factory, segments):
    directory = tmp_path_factory.mktemp("run")
    checkpoints = []
    for number, (choice, length) in enumerate(segments):
        log, history = RunLog(directory, "tracker"), []
        if checkpoints:
            position, history = checkpoints[choice % len(checkpoints)]
            log.resume(position, len(history))
        for _ in range(length):
            history = [*history, float(number)]
            write_losses(log, [len(history)], number)
            checkpoints.append((log.get_position(), history))
    run = load_run(directory)
    assert run["loss"].tolist() == history
    assert run["step"].tolist() == list(range(1, len(history) + 1))


def test_a_new_run_archives_the_earlier_log(tmp_path):
    averager, tracker = RunLog(tmp_path, "averager"), RunLog(tmp_path, "tracker")
    averager.record_event(1, "sample")
    with pytest.warns(UserWarning, match="earlier-1"):
        write_losses(RunLog(tmp_path, "tracker"), [1], 2.0)
    write_losses(tracker, [1, 2], 1.0)
    new, earlier = load_run(tmp_path), load_run(tmp_path / "earlier-1")
    assert (new["loss"].tolist(), new.events) == ([2.0], [])
    assert (earlier["loss"].tolist(), len(earlier.events)) == ([1.0, 1.0], 1)


def test_a_checkpoint_of_another_run_does_not_continue_this_log(tmp_path):
    other = RunLog(tmp_path / "other", "tracker")
    write_losses(other, [1], 1.0)
    write_losses(RunLog(tmp_path, "tracker"), [1, 2], 2.0)
    log = RunLog(tmp_path, "tracker")
    log.resume(other.get_position(), 1)
    with pytest.warns(UserWarning, match="another run"):
        write_losses(log, [2], 3.0)
    assert load_run(tmp_path)["loss"].tolist() == [3.0]


def test_a_late_source_joins_only_the_run_of_its_own_model(tmp_path):
    model = object()
    tracker = RunLog(tmp_path, "tracker", model)
    write_losses(tracker, [1], 1.0)
    RunLog(tmp_path, "averager", model).record_event(1, "sample")
    assert len(load_run(tmp_path)["loss"]) == len(load_run(tmp_path).events) == 1
    tracker = RunLog(tmp_path / "b", "tracker", model)
    write_losses(tracker, [1], 1.0)
    with pytest.warns(UserWarning, match="another run"):
        RunLog(tmp_path / "b", "averager", object()).record_event(1, "sample")


def test_a_full_disk_warns_once_and_training_continues(tmp_path, monkeypatch):
    log = RunLog(tmp_path, "tracker")
    write_losses(log, [1], 1.0)

    def raise_disk_full(self, entry):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space") as caught:
        patch.setattr(SegmentWriter, "write", raise_disk_full)
        log.record_values(2, {"new": 1.0})
        write_losses(log, [3], 1.0)
    log.record_values(4, {"new": 2.0})
    assert len(caught) == 1
    assert load_run(tmp_path)["step"].tolist() == [1, 4]


@pytest.mark.parametrize("failing_write", [1, 2, 3])
def test_write_errors_at_the_start_archive_nothing_and_lose_no_metadata(
    tmp_path, monkeypatch, failing_write
):
    log, write, calls = RunLog(tmp_path, "tracker"), SegmentWriter.write, itertools.count(1)
    log.update_metadata(optimizer="SGD")

    def fail_after_some_writes(self, entry):
        if next(calls) >= failing_write:
            raise OSError("No space left on device")
        write(self, entry)

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space"):
        patch.setattr(SegmentWriter, "write", fail_after_some_writes)
        write_losses(log, range(1, 5), 1.0)
    write_losses(log, [5], 2.0)
    assert [path.name for path in tmp_path.iterdir()] == ["run.jsonl"]
    run = load_run(tmp_path)
    assert (run["step"].tolist(), run.facts) == ([5], {"tracker": {"optimizer": "SGD"}})


def test_values_logged_after_a_resume_are_stored_with_or_without_a_further_step(tmp_path):
    first = RunLog(tmp_path, "tracker")
    write_losses(first, [1], 1.0)
    tracker, averager = RunLog(tmp_path, "tracker"), RunLog(tmp_path, "averager")
    averager.record_event(0, "start")
    tracker.resume(first.get_position(), 1)
    tracker.record_values(1, {"held_out_loss": 0.5})
    assert load_run(tmp_path)["held_out_loss"].tolist() == [0.5]
    averager.resume(first.get_position(), 1)
    write_losses(tracker, [2], 2.0)
    run = load_run(tmp_path)
    assert (run["loss"].tolist(), run["held_out_loss"][0], run.events) == ([1.0, 2.0], 0.5, [])


def test_values_at_step_0_are_stored_at_once_but_never_displace_a_log(tmp_path):
    averager, tracker = RunLog(tmp_path, "averager"), RunLog(tmp_path, "tracker")
    averager.record_event(0, "start")
    write_losses(tracker, [0], 3.0)
    assert load_run(tmp_path)["loss"].tolist() == [3.0]
    averager.begin_training()
    write_losses(tracker, [1], 2.0)
    write_losses(RunLog(tmp_path, "tracker"), [0], 9.0)
    run = load_run(tmp_path)
    assert (run["loss"].tolist(), run.events) == ([3.0, 2.0], [Event(0, "start", {})])


def test_named_sources_share_a_log_across_a_resume(tmp_path):
    model, position = object(), None
    for step in (1, 2):
        logs = {name: RunLog(tmp_path, f"averager/{name}", model) for name in "abc"}
        for log in logs.values() if position else ():
            log.resume(position, 1)
        for name, log in logs.items():
            log.record_values(step, {name: step})
        position = log.get_position()
    run = load_run(tmp_path)
    assert [run[name].tolist() for name in "abc"] == [[1, 2]] * 3
    assert run.facts.keys() == {"averager/a", "averager/b", "averager/c"}


def test_sane_of_the_first_release_is_labelled_and_never_shares_a_column_with_the_new(tmp_path):
    log = RunLog(tmp_path, "tracker")
    log.record_values(1, {"sane": 10.0})
    earlier = load_run(tmp_path)
    assert earlier["sane"].tolist() == [10.0]
    assert "earlier definition" in str(earlier.sane_definition)

    definition = SaneDefinition("magnitudes", 0.1, 2)
    log.resume(log.get_position(), 1)
    log.update_metadata(**definition.to_metadata())
    log.record_values(2, {"sane": 20.0})
    run = load_run(tmp_path)
    assert run.sane_definition == definition != earlier.sane_definition
    assert [run.series(name)[1].tolist() for name in ("sane_v1", "sane")] == [[10.0], [20.0]]


def test_only_rank_zero_writes_and_any_ranks_checkpoint_resumes(tmp_path):
    write_losses(RunLog(tmp_path, "tracker"), [1, 2], 1.0)
    non_writer = RunLog(tmp_path, "tracker", writes=False)
    write_losses(non_writer, [1, 2], 5.0)
    log = RunLog(tmp_path, "tracker")
    log.resume(non_writer.get_position(), 1)
    write_losses(log, [2], 2.0)
    assert load_run(tmp_path)["loss"].tolist() == [1.0, 2.0]


def test_an_editors_bom_and_line_ends_change_nothing(tmp_path):
    text = (SAMPLE / "run.jsonl").read_text()
    (tmp_path / "run.jsonl").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert pd.DataFrame(load_run(tmp_path)).equals(pd.DataFrame(load_run(SAMPLE)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no run.jsonl"),
        (b"", "not a run log"),
        (b"\xff\xfe\x00", "not a run log"),
        (b'{"format":"talweg-run","version":2}\n', "version 2"),
        ((SAMPLE / "run.jsonl").read_bytes() + b"[0,40,oops]\n", "damaged"),
    ],
)
def test_unreadable_log_raises_with_the_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "run.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_run(tmp_path)


def test_reading_does_not_load_torch():
    code = f"import sys, talweg; talweg.load_run({str(SAMPLE)!r}); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_rows_written_by_a_finalizer_at_exit_are_kept(tmp_path):
    script = """
import sys, weakref
from talweg.storage.runs import RunLog
log = RunLog(sys.argv[1], "tracker")
weakref.finalize(log, log.record_rows, [("steps", 2, {"loss": 2.0}), ("steps", 3, {"loss": 3.0})])
log.record_values(1, {"loss": 1.0})
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert load_run(tmp_path)["loss"].tolist() == [1.0, 2.0, 3.0]
