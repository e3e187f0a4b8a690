"""Reads a page of the manual: its blocks, commands, links and anchors."""

import re
import shlex
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = ["README.md", *sorted(p.relative_to(ROOT).as_posix() for p in ROOT.glob("docs/**/*.md"))]

_PREFIXES = {"sudo", "env", "time", "exec", "until", "while", "if", "then", "else", "do", "!"}


class Block(NamedTuple):
    language: str
    text: str
    runs: bool
    file: str | None  # where it is written before the commands that follow it


def shell_lines(text):
    """The text's commands, each with the lines that its backslashes and quotes continue it on."""
    pending = ""
    for line in text.splitlines(keepends=True):
        pending += line
        try:
            shlex.split(pending, comments=True)
        except ValueError:
            continue
        if not line.endswith("\\\n"):
            yield pending
            pending = ""
    if pending:
        yield pending


def words(line):
    lexer = shlex.shlex(line.replace("\\\n", " "), posix=True, punctuation_chars=";&|()")
    lexer.whitespace_split = True
    try:
        return list(lexer)
    except ValueError:  # prose in a here-document or a code span
        return line.split()


def calls(text):
    """Each program that the text starts, as its name and then its arguments."""
    for line in shell_lines(text):
        call = []
        for word in [*words(line), ";"]:
            if word and not word.strip(";&|()"):
                if call:
                    yield [Path(call[0]).name, *call[1:]]
                call = []
            elif call or not (word in _PREFIXES or re.match(r"\w+=", word)):
                call.append(word)


class Page:
    def __init__(self, path):
        self.path = path
        self._lines = path.read_text().splitlines()
        self._tokens = MarkdownIt("commonmark").enable("table").parse(path.read_text())
        self._inline = [child for token in self._tokens for child in token.children or ()]

    @property
    def blocks(self):
        blocks = []
        for token in self._tokens:
            if token.type == "fence":
                language, before = token.info.strip(), self._lines[max(token.map[0] - 1, 0)].strip()
                runs = language == "sh" and not re.fullmatch(r"<!-- not run: \S.* -->", before)
                file = re.fullmatch(r"Save as `(\S+)`:", before)
                blocks.append(Block(language, token.content, runs, file and file[1]))
        return blocks

    @property
    def calls(self):
        """All that the page shows, whether it is run or not, and in its sentences too."""
        texts = [token.content for token in self._inline if token.type == "code_inline"]
        for block in self.blocks:
            if block.language in ("sh", "bash", "shell"):
                texts.append(block.text)
            elif block.language == "console":
                texts += re.findall(r"^\$ ((?:.*\\\n)*.*)", block.text, re.MULTILINE)
        return [call for text in texts for call in calls(text)]

    @property
    def links(self):
        found = [token.attrs.get("href") or token.attrs.get("src") for token in self._inline]
        for token in (*self._tokens, *self._inline):
            if token.type.startswith("html"):
                found += re.findall(r'(?:href|src|srcset)="([^"]+)"', token.content)
        return [link for link in found if link]

    @property
    def anchors(self):
        """As GitHub makes them from the headings."""
        seen, anchors = Counter(), set()
        for token, inline in zip(self._tokens, self._tokens[1:], strict=False):
            if token.type == "heading_open":
                title = "".join(child.content for child in inline.children)
                slug = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
                anchors.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
                seen[slug] += 1
        return anchors
