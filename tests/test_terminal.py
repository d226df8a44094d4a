from klaam_pipeline import terminal


def test_progress_shows_in_a_log_file_every_two_minutes(capsys):
    now = 0
    with terminal.progress_bar() as progress:
        progress.get_time = lambda: now
        task = progress.add_task("Caching", total=10)
        for minute in range(1, 6):
            now = 60 * minute
            progress.advance(task)
        lines = capsys.readouterr().err.splitlines()
    assert [line.split()[-2] for line in lines] == ["2/10", "4/10"]
