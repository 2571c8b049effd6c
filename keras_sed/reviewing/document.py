"""Assembling a page's markup, styles, scripts and data into one offline HTML file."""

import hashlib
import html
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

from matplotlib import colormaps

from keras_sed.labels.colours import COLOUR_MAP
from keras_sed.labels.writers import escape_text

_DIRECTORY = Path(__file__).parent
# Every page starts with these.
_SHARED_ASSETS = (_DIRECTORY / "snippets.css", _DIRECTORY / "snippets.js", _DIRECTORY / "tables.js")


def render_document(title: str, assets: Sequence[Path], page_data: Mapping[str, Any]) -> str:
    """Return a page that embeds `assets`, and that can load nothing else.

    Args:
        title: The page's title, as plain text.
        assets: `.html` fragments of the body, `.css` files and `.js` files. The scripts form one
            module, in this order, after `snippets.js` and `tables.js`.
        page_data: JSON values, which the scripts read as `pageData`.
    """

    def join_assets(suffix: str) -> str:
        paths = (path for path in (*_SHARED_ASSETS, *assets) if path.suffix == suffix)
        return "\n".join(path.read_text("utf-8") for path in paths)

    colour_map = colormaps[COLOUR_MAP](range(256), bytes=True).ravel().tolist()
    page_json = json.dumps({**page_data, "colourMap": colour_map})
    return Template((_DIRECTORY / "document.html").read_text("utf-8")).substitute(
        title=html.escape(escape_text(title)),
        css=join_assets(".css"),
        body=join_assets(".html"),
        script=join_assets(".js"),
        # With "<" escaped, no file name or label can close the script element.
        page_data=page_json.replace("<", "\\u003c"),
    )


def compute_id(*values: object) -> str:
    """Hash JSON `values` to a key for the browser's storage."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:20]
