"""The HTML and the style sheet that the pages share."""

import base64
import html
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Sequence

from ..summary import printable

_MAX_NAME_LETTERS = 80
_MAX_COLUMNS_ON_PHONE = 4

_TAG = re.compile("<[^>]*>")
_CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body{font:15px/1.5 system-ui,sans-serif;color:#0f172a;max-width:1080px;margin:24px auto;padding:0 16px}
h1{margin:0;overflow-wrap:anywhere} h2{margin:24px 0 6px;font-size:19px} p{margin:4px 0;color:#475569}
.grid{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(330px,100%),1fr));gap:12px;align-items:start}
.halves{grid-template-columns:repeat(auto-fill,minmax(min(480px,100%),1fr));gap:12px 28px}
figure{margin:0} figcaption{font-weight:600} figure img{width:100%}
.wide{grid-column:1/-1} .wide div{display:grid;grid-template-columns:repeat(8,1fr);gap:4px}
.wide img{image-rendering:pixelated}
.scroll{overflow-x:auto} table{border-collapse:collapse;width:100%;font-variant-numeric:tabular-nums}
td,th{padding:3px 10px 3px 0;text-align:left;border-bottom:1px solid #e2e8f0}
figcaption,li,p{overflow-wrap:anywhere} td,th{overflow-wrap:break-word;max-width:44em}
li,mark{color:#b45309;background:none} mark{display:block;min-width:18em}
.key{display:inline-block;width:22px;margin-right:6px;vertical-align:middle;border-top:3px solid transparent}
.bar{display:inline-block;width:60px;height:9px;margin-right:6px;background:#e2e8f0}
.bar span{display:block;height:100%;background:#2563eb} .share{white-space:nowrap}
@media (max-width:940px){
td{font-size:13px} th{font-size:12px} td,th{overflow-wrap:anywhere;min-width:5em;padding-right:6px}
.bar{width:20px} mark{min-width:0} .wide div{grid-template-columns:repeat(4,1fr)}
.stacked table,.stacked tbody{display:block} .stacked tr:first-child,.stacked td:empty{display:none}
.stacked tr{display:flex;flex-wrap:wrap;gap:0 14px;padding:6px 0;border-bottom:1px solid #e2e8f0}
.stacked td{min-width:0;padding:0;border:0} .stacked td:first-child{width:100%;font-weight:600}
.stacked td::before{content:attr(data-heading) " ";color:#64748b;font-weight:400}
}
"""


class Html(str):
    """Markup that is safe as it is. `escape` treats any other string as text."""


def escape(value: object) -> Html:
    return value if isinstance(value, Html) else Html(html.escape(printable(value)))


def shortened(text: str) -> str:
    """The text, without its middle if it is too long for a table."""
    half = _MAX_NAME_LETTERS // 2
    return text if len(text) <= _MAX_NAME_LETTERS else f"{text[:half]}…{text[-half:]}"


def number(value: float) -> str:
    """A number with about four significant digits, and a dash for NaN."""
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    """Such as "1 episode" or "1,024 episodes"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def note_text(note: object) -> str:
    """A value of a store's `attrs`: text as it is, and anything else as JSON."""
    return note if isinstance(note, str) else json.dumps(note)


def percent(share: float) -> str:
    """A share, which reads 0% or 100% only if it is exactly that."""
    if math.isnan(share):
        return "-"
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def share_bar(share: float) -> Html:
    """A share as a small bar and a percentage."""
    if math.isnan(share):
        return Html(percent(share))
    bar = f'<span class="bar"><span style="width:{share:.0%}"></span></span>'
    return Html(f'<span class="share">{bar}{percent(share)}</span>')


def line_key(text: object, colour: str = "transparent", style: str = "solid") -> Html:
    """An entry of a legend: a short line as it is drawn in a chart, and then the text."""
    return Html(f'<span class="key" style="border-top:3px {style} {colour}"></span>{escape(text)}')


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>" if text else ""


def not_shown(count: int, noun: str) -> str:
    """A paragraph that says how many things were left out, or nothing if `count` is not positive."""
    return paragraph(f"Not shown: {counted(count, f'more {noun}')}.") if count > 0 else ""


def table(headings: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """A table. On a phone, one with many columns shows each row as a block, with each heading before its value."""
    is_stacked = len(headings) > _MAX_COLUMNS_ON_PHONE
    escaped = [escape(text) for text in headings]
    cell_tags = [f'<td data-heading="{_TAG.sub("", text)}">' if is_stacked else "<td>" for text in escaped]
    html_rows = ["".join(f"<th>{text}</th>" for text in escaped)]
    for row in rows:
        html_rows.append("".join(f"{tag}{escape(cell)}</td>" for tag, cell in zip(cell_tags, row, strict=True)))
    body = "".join(f"<tr>{cells}</tr>" for cells in html_rows)
    return f'<div class="scroll{" stacked" if is_stacked else ""}"><table>{body}</table></div>'


def inline_png(save: Callable[..., object], alt: str) -> str:
    """An `<img>` that embeds its data. `save` is the method that writes a Pillow image or a matplotlib figure."""
    png = io.BytesIO()
    save(png, format="png")
    return f'<img alt="{escape(alt)}" src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'


def heading(text: str) -> str:
    return f"<h2>{escape(text)}</h2>"


def grid(items: Iterable[str], *, halves: bool = False) -> str:
    """Lay out figures or tables three in a row, or two."""
    return f'<div class="grid{" halves" if halves else ""}">{"".join(items)}</div>'


def warnings_section(warnings: list[str]) -> str:
    items = "".join(f"<li>{escape(line)}</li>" for line in warnings)
    return f"{heading('Warnings')}<ul>{items}</ul>" if warnings else ""


def page(title: str, sections: Iterable[str]) -> str:
    """The whole document, which can load nothing and run no script."""
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_POLICY}">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>{''.join(sections)}</html>"
    )
