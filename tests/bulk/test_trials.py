import pytest

from tokenpace.cli.run.view import print_forecast
from tokenpace.tasks import App, bulk
from tokenpace.tasks.bulk.forecasting import forecast as forecasting


def test_a_limit_sends_the_first_rows_once_and_the_forecast_counts_down(fleet, files):
    prompts = files.prompts(30)
    files.write({"bad": ""} | prompts)
    assert (forecast := bulk.forecast(files.job(limit=5), app=fleet.app)).trial_rows == 20
    assert (forecast.left, forecast.past_limit) == (5, 25)
    for _ in range(2):
        summary = bulk.run(files.job(limit=5), app=fleet.app)
        assert (summary.stopped, summary.succeeded, summary.left, len(files.calls())) == ("limit", 5, 25, 5)
    assert set(files.lines()) == {"bad", *list(prompts)[:5]}
    forecast = bulk.forecast(files.job(), app=fleet.app)
    assert (forecast.trial_rows, forecast.trial_limit, forecast.first_prompt) == (15, 20, prompts["k5"])
    files.write(prompts)
    assert bulk.run(files.job(limit=20), app=fleet.app).ok
    assert bulk.forecast(files.job(), app=fleet.app).trial_rows == 0
    assert bulk.run(files.job(limit=99), app=fleet.app).stopped is None and len(files.calls()) == 30


def test_the_dry_run_prints_the_first_prompt_with_its_instruction(fleet, files, capsys):
    files.write({"a": "one\n\x1b[2Jtwo"})
    job = files.job(template="Say {prompt}", config={"system_instruction": "Be brief."})
    print_forecast(job, bulk.forecast(job, app=fleet.app))
    out = capsys.readouterr().out
    assert "key 'a':\n\n[system]\nBe brief.\n[user]\nSay one\n [2Jtwo\n" in out and "needs 1 more trial row " in out


@pytest.mark.parametrize("sample_rows", [2, 100])
def test_rows_beyond_the_context_window_are_listed_sampled_or_not(make_settings, files, monkeypatch, sample_rows):
    monkeypatch.setattr(forecasting, "_SAMPLE_ROWS", sample_rows)
    # Its window is 8,192 tokens.
    app, problems = App(make_settings(models={"gemini-2.5-flash-tts": {"tpm": 10**8}})), []
    files.write({"long": "word " * 20_000} | files.prompts(9) | {"fits": "word " * 2000})
    forecast = bulk.forecast(files.job(), app=app, on_problem=problems.append)
    assert (forecast.left, forecast.bad, [problem.key for problem in problems]) == (10, 1, ["long"])
    assert "context window of 8,192" in problems[0].message


def test_the_dry_run_prints_what_the_locale_cannot_hold(fleet, files):
    files.write({"a": "Fähre"})
    out, _ = files.start(fleet.env | {"PYTHONIOENCODING": "ascii"}, "--dry-run").communicate()
    assert "F\\xe4hre" in out and "1 to send" in out
