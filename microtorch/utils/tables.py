"""Tables of text, for a terminal and for Jupyter. The first `left` columns are words, and the rest are numbers."""

from html import escape


def as_text(heading: list[str], rows: list[list[str]], left: int = 1) -> str:
    widths = [max(map(len, column)) for column in zip(heading, *rows)]
    lines = [
        "  ".join(
            cell.ljust(width) if i < left else cell.rjust(width) for i, (cell, width) in enumerate(zip(row, widths))
        )
        for row in (heading, ["-" * width for width in widths], *rows)
    ]
    return "\n".join(line.rstrip() for line in lines)


def as_html(heading: list[str], rows: list[list[str]], left: int) -> str:
    def line(tag: str, row: list[str]) -> str:
        cells = (
            f'<{tag} style="text-align:{"left" if i < left else "right"};white-space:pre">{escape(cell)}</{tag}>'
            for i, cell in enumerate(row)
        )
        return f"<tr>{''.join(cells)}</tr>"

    return (
        f"<table><thead>{line('th', heading)}</thead><tbody>{''.join(line('td', row) for row in rows)}</tbody></table>"
    )
