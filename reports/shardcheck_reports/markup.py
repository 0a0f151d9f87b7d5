"""Keeps users' text from acting as markup, or on a terminal."""

import re


def printable(text: str) -> str:
    """Keeps names from users' files from acting on a terminal, or breaking XML."""
    odd = {ord(each) for each in set(text) if not each.isprintable() and each not in "\n\t"}
    return text.translate(dict.fromkeys(odd, "?"))


def escaped(value: object) -> str:
    """One line of plain text in Markdown."""
    one_line = " ".join(printable(str(value)).split())
    special = r"[\\`*\[\]<>|&~#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(special, lambda match: f"&#{ord(match[0])};", one_line)


def fenced(text: str, language: str = "") -> str:
    """A code block that no text within it can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text).rstrip()}\n{fence}"
