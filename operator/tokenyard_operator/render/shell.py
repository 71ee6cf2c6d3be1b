"""Splits text into words as a POSIX shell would. Nothing is run, and nothing is looked up.

`shlex` knows neither continued lines nor variables, and takes a `#` inside a word for a comment.
"""

import re

# Blanks may follow the backslash, which is hard to see in a web page, and so may the end of the text.
_CONTINUATION = r"\\[ \t]*(?:\r?\n|\Z)"
_BETWEEN_WORDS = re.compile(rf"(?:\s|{_CONTINUATION}|#[^\n]*|&\s*\Z)*+")
_VARIABLE = r"\$(?P<bare>[A-Za-z_]\w*)|\$\{(?P<braced>[A-Za-z_]\w*)\}|(?P<kept>\$?\$\([-.\w]+\))"
_PART_OF_A_WORD = re.compile(
    r"""'(?P<single>[^']*)'|\$'(?P<of_bash>[^'\\]*)'|"(?P<double>(?:[^"\\]|\\.)*+)"|"""
    rf"{_CONTINUATION}|\\(?P<escaped>.)|{_VARIABLE}|"
    r"""(?P<plain>[^\s'"\\$`|&;<>()]+|\$(?![({']))""",
    re.DOTALL,
)
_OPEN_QUOTE = re.compile(r"""['"]|\$'[^'\\]*\Z""")
_IN_DOUBLE_QUOTES = re.compile(rf"""\\\r?\n|\\(?P<escaped>[$`"\\])|{_VARIABLE}|(?P<code>`|\$[({{])""")


class NeedsShell(Exception):
    """The text does more than give words."""


class OpenQuote(NeedsShell):
    """The text ends inside quotes."""


def split(text: str) -> tuple[list[str], set[str]]:
    """The words, and the variables that they name. `$NAME` becomes Kubernetes' `$(NAME)`."""
    words: list[str] = []
    variables: set[str] = set()
    position = _skip_blanks(text, 0)
    while position < len(text):
        parts = []
        while part := _PART_OF_A_WORD.match(text, position):
            parts.append(_meaning(part, variables))
            position = part.end()
        words.append("".join(parts))
        after = _skip_blanks(text, position)
        if after == position < len(text):
            if _OPEN_QUOTE.match(text, position):
                raise OpenQuote("a quote that is never closed")
            raise NeedsShell(_describe(text[position]))
        position = after
    return words, variables


def _skip_blanks(text: str, position: int) -> int:
    blanks = _BETWEEN_WORDS.match(text, position)
    assert blanks, "the pattern matches the empty text"
    return blanks.end()


def _meaning(part: re.Match[str], variables: set[str]) -> str:
    if part.lastgroup is None:
        return ""  # The line is continued.
    text = part[part.lastgroup]
    match part.lastgroup:
        case "double":
            return _IN_DOUBLE_QUOTES.sub(lambda inner: _meaning(inner, variables), text)
        case "bare" | "braced":
            variables.add(text)
            return f"$({text})"
        case "code":
            raise NeedsShell(_describe(text[0]))
    return text


def _describe(character: str) -> str:
    if character in "$`":
        return "a substitution, such as $(command), ${NAME:-default} or $'\\n'"
    return f"an unquoted {character}, as in a pipe, a redirection or a <placeholder>"
