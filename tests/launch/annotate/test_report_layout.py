"""A report's layout in the browser that the tests of the labelling page share."""

from dotseg.launch.report.page import ReportPage, build_tables


def test_printed_table_fits_the_page_and_names_stay_text(browser, tmp_path):
    name = "<script>" + "x" * 110
    rows = [{"image": name, "region": name, "count": "1,073", "95% interval": "0 to 1,460"}]
    ReportPage("", "", tables=build_tables("Counts", rows), next_steps=[f"`{name}`"]).write(tmp_path / "report.html")
    with browser.new_page(viewport={"width": 680, "height": 900}) as page:  # A4 less its margins
        page.emulate_media(media="print")
        page.goto((tmp_path / "report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 680
        assert page.locator("td").all_inner_texts() == list(rows[0].values())
