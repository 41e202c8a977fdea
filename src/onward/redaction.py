"""Keeps tokens and passwords out of all that a run writes.

A secret is known by the name of its setting, option or environment variable, by its shape, or by its place
in a URL. What is written has a placeholder instead, which may name where the secret came from.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

HIDDEN = "<hidden>"
PLACEHOLDER = re.compile(r"<hidden(?:: ([^<>]{1,200}))?>")

_SERVICES = "api|auth|access|hf|hub|huggingface|github|gh|gitlab|wandb|comet|neptune|openai|aws|slack|bot"
_SURELY = re.compile(
    rf"(.*_)?(pass(word|wd|phrase)|secret|credentials?|authorization|(secret|private|license|{_SERVICES})_?key"
    rf"|(secret|bearer|refresh|session|security|sas|{_SERVICES})_?token)"
)
_OF_A_TOKENIZER = re.compile(
    r"(.*_)?(pad|eos|bos|unk|mask|sep|cls|start|end|stop|special|image|placeholder|initializer|class)_token"
)
_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}|glpat-[\w-]{20,}"
    r"|sk-(?=[\w-]*[A-Z])[\w-]{20,}|xox[abprs]-[\w-]{10,}|(AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{35}|wandb_v1_\w{20,}"
    r"|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]+|(?<=Bearer )[\w.~+/=-]{8,})"
)
_HEADER = re.compile(r"(?i)\b(authorization|[a-z-]{1,30}-(?:key|token)): *(?:[a-z]+ )?[^\s<]{8,}")
_NAMES_A_VERSION = re.compile(r"(?i)rev|commit|sha|hash|checksum|name|dir|id$")
_USER_INFO = re.compile(r"(?<=[a-zA-Z0-9]:/)(/?)(?!git@)[^\s/@:]*(:[^\s/]*|[^\s/@:]{12})@(?=[\w\[])")
_QUERY = re.compile(r"(?<![A-Za-z0-9+.-])([A-Za-z][A-Za-z0-9+.-]{1,20}:/[^\s?]{1,2000}\?)([^\s#'\"]+)")
_SIGNATURE = re.compile(r"(^|&)(x-amz-|x-goog-)?sig(nature)?=", re.IGNORECASE)
_RANDOM_WORD = re.compile(r"(?=.*[0-9])(?=.*[A-Za-z])[A-Za-z0-9+=]{24,}")

_declared: set[str] = set()


def declare(value: str) -> None:
    """Hide this value wherever it turns up."""
    if value and not PLACEHOLDER.search(value):
        _declared.add(value)


def declare_named(tree: Any, name: str = "") -> None:
    """Declare the values in a tree of settings whose names mark them as secrets."""
    if isinstance(tree, Mapping | list | tuple):
        for key, value in tree.items() if isinstance(tree, Mapping) else ((name, item) for item in tree):
            declare_named(value, str(key))
    elif isinstance(tree, str) and is_secret(name, tree) and _is_unmistakable(tree):
        declare(tree)


def is_secret(name: str, value: str) -> bool:
    match _kind_of(name):
        case "secret":
            return bool(value) and not value.startswith(("/", "~/", "./"))  # the path of a key file is none
        case "token":
            is_plain_name = name.isupper() or name.lstrip("-").rpartition(".")[2].lower() == "token"
            is_random = len(value) >= 12 and any(map(str.isdigit, value))
            return (is_plain_name or is_random) and _is_unmistakable(value) and value[0] not in "<["
        case "key":
            return _RANDOM_WORD.fullmatch(re.sub("[-_]", "", value)) is not None
    return False


def redacted(tree: Any, name: str = "", names_sources: bool = False) -> Any:
    """Copy a text or a tree of plain values, with placeholders for the secrets."""
    known = known_secrets()

    def walk(node: Any, key: str) -> Any:
        if isinstance(node, Mapping):  # a change is {"was": ..., "now": ...} under its setting's name
            return {k: walk(value, key if k in ("was", "now") else str(k)) for k, value in node.items()}
        if isinstance(node, list | tuple):
            return [walk(item, key) for item in node]
        if not isinstance(node, str) or PLACEHOLDER.fullmatch(node):
            return node
        if node in known or is_secret(key, node):
            return _placeholder(known.get(node) if names_sources else None)
        return _redacted_text(node, known)

    return walk(tree, name)


def redacted_command(words: Sequence[str]) -> list[str]:
    """Hide whatever may be a secret in a command.

    More is hidden here than elsewhere, since nothing is computed from a stored command.
    """
    known = known_secrets()
    secrets = {value for name, value in _options(words) if _may_be_secret(name, value)}
    kept: list[str] = []
    for word in words:
        name, equals, value = word.partition("=") if re.match(r"[\w.+-]+=[^=]", word) else ("", "", word)
        is_positional = not (name or (kept and kept[-1].startswith("-")))
        is_hidden = value in secrets or value in known or (is_positional and _may_be_secret("", value))
        kept.append(f"{name}{equals}{HIDDEN if is_hidden else _redacted_text(value, known)}")
    return kept


def _may_be_secret(name: str, value: str) -> bool:
    is_random = _RANDOM_WORD.fullmatch(value.replace("-", "")) and value.count("-") in (0, 4)
    is_token = _kind_of(name) == "token" and not value.isdigit()
    return is_secret(name, value) or is_token or bool(is_random and not _NAMES_A_VERSION.search(name))


def masked(content: bytes) -> bytes:
    """Replace each known secret with as many asterisks, which suits a file of any format."""
    for secret in filter(_is_unmistakable, known_secrets()):
        content = content.replace(raw := secret.encode(errors="replace"), b"*" * len(raw))
    return content


def known_secrets() -> dict[str, str | None]:
    """Return this process's secrets, the longest first, each with its environment variable or option."""
    found: dict[str, str | None] = dict.fromkeys(_declared)
    found |= {v: name for name, v in _options(sys.argv) if is_secret(name, v) and _is_unmistakable(v)}
    for name in filter(_kind_of, os.environ):
        if is_secret(name, value := os.environ[name]) and _is_unmistakable(value):
            found[value] = f"${name}"
    return dict(sorted(found.items(), key=lambda item: -len(item[0])))


def secrets_by_source() -> dict[str, str]:
    """Return the secrets that a restart is given again, by their environment variable or option."""
    found = {name: value for name, value in _options(sys.argv) if _redacted_text(value, {}) != value}
    found |= {f"${name}": url for name, url in os.environ.items() if "@" in url and _USER_INFO.search(url)}
    return found | {source: secret for secret, source in known_secrets().items() if source}


def with_sources(text: str, secrets: Mapping[str, str]) -> str:
    for source, secret in secrets.items():
        text = text.replace(secret, _placeholder(source))
    return text


def without_own_secrets(text: str, name: str) -> str:
    """Hide secrets in a user's value, wherever they came from. Only sure signs of a secret count."""
    if _kind_of(name) == "secret" and is_secret(name, text) and not PLACEHOLDER.search(text):
        return _placeholder(next((option for option, value in _options(sys.argv) if value == text), None))
    return text if "<hidden" in text else _redacted_text(text, {})


def refilled(text: str) -> str:
    """Replace placeholders with the secrets that this process has from the sources that they name."""
    values = dict(_options(sys.argv)) | secrets_by_source()
    return PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), text)


def may_be_equal(a: Any, b: Any) -> bool:
    """Tell whether two values differ only in secrets, which may be rotated, added or dropped."""
    return HIDDEN in (a, b) if isinstance(a, str | None) and isinstance(b, str | None) else False


def _placeholder(source: str | None) -> str:
    return f"<hidden: {source}>" if source else HIDDEN


def _redacted_text(text: str, known: Mapping[str, str | None]) -> str:
    for secret in filter(_is_unmistakable, known):
        text = text.replace(secret, HIDDEN)
    if ":/" in text:
        text = _USER_INFO.sub(rf"\1{HIDDEN}@", text)
        text = _QUERY.sub(lambda match: match[1] + _redacted_query(match[2]), text)
    return _SHAPES.sub(HIDDEN, _HEADER.sub(rf"\1: {HIDDEN}", text) if ":" in text else text)


def _redacted_query(query: str) -> str:
    if _SIGNATURE.search(query):  # its dates change with the signature
        return HIDDEN
    pairs = [part.partition("=") for part in query.split("&")]
    return "&".join(
        f"{name}={HIDDEN}"
        if _kind_of(name) in ("secret", "token") or name in ("key", "auth")
        else name + equals + value
        for name, equals, value in pairs
    )


def _options(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each name and value, from `--token X`, `--token=X` or `token=X`."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if not equals and word.startswith("-") and not following.startswith("-"):
            value = following
        if value and re.fullmatch(r"[\w.+-]{1,100}", name):
            yield name, value


@lru_cache(4096)
def _kind_of(name: str) -> str | None:
    """Classify a name: "secret" if the name alone tells, or "token" or "key", which have other meanings."""
    words = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name[-100:]).lower()).strip("_")
    if _SURELY.fullmatch(words):
        return "secret"
    last = words.rpartition("_")[2]
    return last if last in ("token", "key") and not _OF_A_TOKENIZER.fullmatch(words) else None


def _is_unmistakable(value: str) -> bool:
    """Tell whether a value is too unusual to turn up in a text as an ordinary word or number."""
    is_word = len(value) < 16 and (value.isdigit() or (value.isalpha() and value[1:].islower()))
    return len(value) >= 8 and not is_word and not re.search(r"\s", value)
