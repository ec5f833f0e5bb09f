"""Writing names of any script into pictures, with the fonts that are installed."""

from bisect import bisect
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

from PIL import ImageDraw, ImageFont

from mbaops.errors import printable

FONT_SIZE = 14


def legible(text: str) -> str:
    """A character that no installed font has becomes an escape, so that names stay distinct."""
    return "".join(c if c.isascii() or font_file(c) else ascii(c)[1:-1] for c in printable(text))


def matplotlib_families(texts: Iterable[str]) -> list[str]:
    """The font families with which matplotlib can write these `legible` texts."""
    from matplotlib import font_manager

    families = ["DejaVu Sans"]
    for file in sorted({font_file(c) or "" for c in "".join(texts) if not c.isascii()}):
        font_manager.fontManager.addfont(file)
        families.append(font_manager.FontProperties(fname=file).get_name())
    return families


def shortened(text: str, width: float) -> str:
    """Legible text of at most `width` pixels. Names differ at both ends, so the middle goes."""
    if text_width(legible(text)) <= width:
        return legible(text)

    def ends(kept: int) -> str:
        return legible(f"{text[: kept // 2]}...{text[kept // 2 - kept :]}")

    lengths = range(2, min(len(text), int(width)))
    return ends(1 + bisect(lengths, width, key=lambda kept: text_width(ends(kept))))


def text_width(text: str) -> float:
    return sum(font.getlength(run) for font, run in _runs(text))


def write(draw: ImageDraw.ImageDraw, left: float, baseline: int, text: str) -> None:
    """Draws legible text in black."""
    for font, run in _runs(text):
        draw.text((left, baseline), run, "black", font, anchor="ls")
        left += font.getlength(run)


@cache
def font_file(character: str) -> str | None:
    """The first font that has a character."""
    for path in _font_files():
        with suppress(OSError, RuntimeError):
            if _face(path).get_char_index(ord(character)) and _font(path):
                return path
    return None


def _runs(text: str) -> list[tuple[Any, str]]:
    """The text in pieces of one font each, which are long so that letters join and keep order."""
    if text.isascii():
        return [(_font(None), text)]
    paths: list[str | None] = []
    for character in text:
        last = paths[-1] if paths else None
        has_it = last and _face(last).get_char_index(ord(character))
        paths.append(last if has_it else font_file(character))
    pieces = groupby(zip(paths, text, strict=True), lambda pair: pair[0])
    return [(_font(path), "".join(c for _, c in piece)) for path, piece in pieces]


@cache
def _font_files() -> list[str]:
    """Matplotlib's own DejaVu Sans, and then the system's fonts, the plain ones first."""
    try:
        from matplotlib import font_manager
    except ImportError:
        return []

    def fanciness(path: str) -> tuple[bool, bool, str]:
        name = Path(path).stem.lower()
        return any(word in name for word in ("bold", "italic", "oblique")), "sans" not in name, name

    system = [path for path in font_manager.findSystemFonts() if "LastResort" not in path]
    return [str(font_manager.findfont("DejaVu Sans")), *sorted(system, key=fanciness)]


@lru_cache(16)
def _face(path: str) -> Any:
    from matplotlib import ft2font

    return ft2font.FT2Font(path)


@cache
def _font(path: str | None) -> Any:
    return ImageFont.truetype(path, FONT_SIZE) if path else ImageFont.load_default(FONT_SIZE)
