"""Render a report's template, for a notebook or as one file."""

from abc import ABC, abstractmethod
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

from ..._utils.row_display import format_plain_text
from ..._utils.tables import import_optional_dependency


class HTMLReport(ABC):
    """A report whose template extends ``base.html``, and receives the report as ``report``."""

    template_name: ClassVar[str]

    @property
    @abstractmethod
    def title(self) -> str:
        """The heading of the report."""

    def to_html(self, path: str | PathLike[str]) -> None:
        """Write the report as one HTML file, which loads nothing from the network.

        The file contains training rows. Send it only to people who may see them.

        Parameters
        ----------
        path : str or path-like
            The file to create or overwrite.

        See Also
        --------
        InfluenceExplainer.create_report : Create a report on one prediction.
        audit_data : Check labels, cells, duplicates and slices in one call.

        Examples
        --------
        >>> from pathlib import Path
        >>> from tempfile import TemporaryDirectory
        >>> from sklearn.linear_model import LinearRegression
        >>> from skinfluence import InfluenceExplainer
        >>> X, y = [[0], [1], [2], [3], [4]], [0, 1, 2, 3, 9]
        >>> explainer = InfluenceExplainer(LinearRegression()).fit(X, y)
        >>> with TemporaryDirectory() as output_directory:
        ...     path = Path(output_directory) / "report.html"
        ...     explainer.create_report([[5]]).to_html(path)
        ...     html = path.read_text(encoding="utf-8")
        >>> "<table" in html
        True
        """
        Path(path).write_text(self._render_template(is_document=True), encoding="utf-8")

    def _repr_html_(self) -> str:
        return self._render_template(is_document=False)

    def _render_template(self, **variables: Any) -> str:
        jinja2 = import_optional_dependency("jinja2")
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            # This also makes text of a value that claims to be safe HTML.
            finalize=format_plain_text,
        )
        return environment.get_template(self.template_name).render(report=self, **variables)
