import base64
import html.parser

from unitprune.methods.evaluation.agreement import Agreement, Share
from unitprune.methods.evaluation.judge import Judgement, MetricChange
from unitprune.reports.report import Figures, Report, Width

REPORT = Report(
    model_name="<script>alert(1)</script>",
    asked="at most 50.0% of the MACs",
    method="scorer norm",
    before=Figures(2000, 100, None, 4.0, 0.9),
    after=Figures(1000, 25, None, 3.0, 0.81),
    batch_size=32,
    judgement=Judgement(
        (Agreement("<i>", "logits", Share(39, 40), (2, Share(3, 4))),),
        held_out=40,
        changes=(MetricChange("<i>", "accuracy", 0.9, 0.81, True),),
        validated=1000,
    ),
    fitted=360,
    stopped=("It ran out of units.",),
    widths=(Width("$<b>", 16, 4, None), Width("out", 3, 3, "they are a model output")),
    uncounted=(),
)


def test_the_text_has_every_figure():
    rows = [line.split() for line in str(REPORT).splitlines()]

    assert ["MACs", "2,000", "1,000", "0.50"] in rows and [
        "$<b>",
        "16",
        "4",
        "0.25",
    ] in rows
    assert ["Validation", "accuracy", "0.9", "0.81", "0.90"] in rows
    assert "File size" not in str(REPORT)
    assert "All units of out stay: they are a model output." in str(REPORT)


def test_the_verdict_comes_first():
    assert str(REPORT).split("\n\n")[0].splitlines() == [
        "Asked:   at most 50.0% of the MACs.",
        "Reached: 50.0% of the MACs and 25.0% of the parameters, at 1.33 times the "
        "speed.",
        "Lost:    On 1,000 validation examples, accuracy of '<i>' goes from 0.9 to "
        "0.81.",
        "Lost:    On 40 held-out examples, output '<i>' (logits) agrees with the full "
        "model on 39 of 40 (97.5%) decisions; class 2 fares worst, and keeps 3 of 4 "
        "(75.0%).",
        "Stopped: It ran out of units.",
    ]


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    tags = []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(
        (tag, dict(attributes))
    )

    REPORT.save(tmp_path / "report.html")

    page = (tmp_path / "report.html").read_text()
    parser.feed(page)
    assert not {"script", "b", "i", "link"} & {tag for tag, _ in tags}
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    assert len(sources) == 2
    assert all(
        b"<svg" in base64.b64decode(source.split("base64,")[1]) for source in sources
    )
    assert "<td>2,000</td>" in page and "<td>2,000</td>" in REPORT._repr_html_()
