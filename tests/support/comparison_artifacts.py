"""A comparison as a workflow's job uploads it."""

import io
import zipfile

from mlx_referee.formats.documents import encode


def archive(comparison, also=(), compression=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", compression) as zipped:
        zipped.writestr("compare.json", encode(comparison))
        zipped.writestr("compare.md", "Passed, says the pull request.")
        for name in also:
            zipped.writestr(name, "Another file.")
    return content.getvalue()
