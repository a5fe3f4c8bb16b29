from talweg.cli import output


def test_progress_is_logged_at_intervals_without_a_terminal(monkeypatch, capsys):
    with output.show_progress("Measuring") as progress:
        progress(1, 2000)
        monkeypatch.setattr(output, "_LOG_INTERVAL_SECONDS", 0)
        progress(2, 2000)
        progress(3, None)
    assert capsys.readouterr() == ("", "Measuring: 2 of 2,000\nMeasuring: 3\n")
