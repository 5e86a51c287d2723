"""Results as plain text, for `print()`."""

import pkgutil

from ppa.reporting.console import capture_text

_PRINTERS = {
    "Advice": "advice:print_advice",
    "Calibration": "calibration:print_calibration",
    "Candidate": "advice:print_candidate",
    "Check": "check:print_check",
    "Comparison": "comparison:print_comparison",
    "Diagnosis": "job:print_job",
    "Export": "export:print_export",
    "Forecast": "forecast:print_forecast",
    "HtmlReport": "saved_runs:print_report",
    "Learnt": "calibration:print_learnt",
    "Pipeline": "check:print_pipeline",
    "RowList": "tables:print_rows",
    "Run": "advice:print_run",
    "RunTransfer": "saved_runs:print_transfer",
    "Scaling": "scaling:print_scaling",
    "SourceListing": "check:print_listing",
    "Verification": "stores:print_verification",
}
"""They are named, and not imported, since the modules of some results load torch."""


def describe_result(result: object) -> str:
    name = next(it.__name__ for it in type(result).__mro__ if it.__name__ in _PRINTERS)
    return capture_text(pkgutil.resolve_name(f"ppa.reporting.{_PRINTERS[name]}"), result)
