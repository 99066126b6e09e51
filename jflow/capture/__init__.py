"""Recording a Python function, and replaying it for as long as nothing that it depends on changes."""

from jflow.capture.dry_run import dry_run

__all__ = ["dry_run"]
