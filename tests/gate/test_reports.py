from pathlib import Path
from xml.etree import ElementTree

from markdown_it import MarkdownIt

from normopt.gate import reports
from normopt.gate.entry import Entry
from normopt.gate.outcome import Outcome
from normopt.gate.results import Result, Results

AWKWARD = 'a|b <img src=x> `c` *d* _e_ [f](g) &amp; \\ ]]> \x1b[31m\x00 "h" é\nnext'
SHOWN = AWKWARD.replace("\x1b", "\\x1b").replace("\x00", "\\x00")


def results():
    broken = Outcome.failed("crash", AWKWARD)
    broken.log = AWKWARD
    entries = [
        Result.judge(Entry(AWKWARD, AWKWARD, target="cpu"), broken, []),
        Result.judge(Entry("known", "m", target="onnx", expected_failure=AWKWARD), broken, []),
        Result.judge(Entry("fine", "m", target="cpu"), Outcome(rewrites={"fold-bn": 3}, errors={"module": 1e-6}), []),
    ]
    return Results("zoo.toml", [result.id for result in entries], "0", None, {"torch": "2"}, 1.0, entries, [AWKWARD])


def test_junit_parses_and_keeps_names():
    suite = ElementTree.fromstring(reports.junit(results()).encode()).find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "skipped", "errors")] == ["4", "1", "1", "1"]
    failed, known, fine, whole = suite
    assert failed.get("name") == failed.find("failure").get("message") == failed.find("system-err").text == SHOWN
    assert SHOWN in known.find("skipped").get("message") and not len(fine) and whole.find("error") is not None


def test_markdown_shows_names_as_text():
    page = ElementTree.fromstring(f"<p>{MarkdownIt().enable('table').render(reports.markdown(results()))}</p>")
    assert not [element.tag for element in page.iter() if element.tag in ("img", "a", "em")]
    rows = [[cell.text for cell in row] for row in page.iter("tr")]
    assert [row[:2] for row in rows[1:]] == [
        [SHOWN.replace("\n", " "), "FAILED: crash"],
        ["known", "expected: crash"],
        ["fine", "ok"],
    ]


def test_json_reads_back(tmp_path):
    assert Results.read(reports.write(tmp_path, results())[0]) == results()


def test_someone_elses_file_is_not_replaced(cli, zoo):
    zoo("small")
    Path("summary.md").write_text("My notes")
    assert "summary.md is not a gate's report" in cli("gate zoo.toml -o .", 2).stderr
    assert Path("summary.md").read_text() == "My notes"
