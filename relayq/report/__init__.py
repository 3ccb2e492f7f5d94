"""What quantization did to each layer, for the terminal, as JSON, and as a self-contained page."""

from relayq.graph.node import int8_share
from relayq.report.contents import LayerRow, Report, check_report_path, make_report

__all__ = ["LayerRow", "Report", "check_report_path", "int8_share", "make_report"]
