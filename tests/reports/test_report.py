import base64
import html.parser

from unitprune.reports.report import Agreement, Figures, Report, Width

REPORT = Report(
    model_name="<script>alert(1)</script>",
    method="scorer norm",
    before=Figures(2000, 100, None, 4.0, 0.9),
    after=Figures(1000, 25, None, 3.0, 0.81),
    batch_size=32,
    metric_name="accuracy",
    agreements=(Agreement("out", "logits", 0.975),),
    fitted=90,
    held_out=10,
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
    assert "97.5% of the time" in str(REPORT) and "File size" not in str(REPORT)
    assert "All units of out stay: they are a model output." in str(REPORT)


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    tags = []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(
        (tag, dict(attributes))
    )

    REPORT.save(tmp_path / "report.html")

    page = (tmp_path / "report.html").read_text()
    parser.feed(page)
    assert not {"script", "b", "link"} & {tag for tag, _ in tags}
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    assert len(sources) == 2
    assert all(
        b"<svg" in base64.b64decode(source.split("base64,")[1]) for source in sources
    )
    assert "<td>2,000</td>" in page and "<td>2,000</td>" in REPORT._repr_html_()
