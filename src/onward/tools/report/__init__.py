"""Writes one HTML page on one run or several.

`curves` thins the log, and `page` gathers the rest and fills in `page.html`, where `charts.js` draws.
"""

from onward.tools.report.page import write_report

__all__ = ["write_report"]
