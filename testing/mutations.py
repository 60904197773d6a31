"""Seeded damage to a text file."""

import random
import re

_ODD_VALUES = [
    *("", "0", "-1", "2000000000", "1e400", "9" * 30, "NaN", "0.5", "1,5", "null", "true"),
    *('"text"', "[]", "{}", "[[1]]", '{"a": 1}', "\0", "é", "../.."),
]
_TOKEN = re.compile(r'"[^"]*"|[\w.+-]+|\[[^][]*\]')


def mutations(text, count):
    """Copies with a value or two replaced, a part cut out, or a byte changed."""
    rng = random.Random(0)
    for _ in range(count):
        mutated = text
        for _ in range(rng.randint(1, 2)):
            tokens = list(_TOKEN.finditer(mutated)) or [re.match("", "")]
            start, end = rng.choice(tokens).span()
            if rng.random() < 0.15:
                end = rng.randint(start, len(mutated))
            mutated = mutated[:start] + rng.choice(_ODD_VALUES) + mutated[end:]
        data = bytearray(mutated.encode())
        if data and rng.random() < 0.1:
            data[rng.randrange(len(data))] = rng.randrange(256)
        yield bytes(data)


def amplifications(text, count):
    """Copies of some hundred kilobytes, in which a token, a line or a bracket is repeated."""
    rng = random.Random(0)
    tokens, lines = list(_TOKEN.finditer(text)), list(re.finditer(r".*\n", text + "\n"))
    for _ in range(count):
        start, end = rng.choice(rng.choice([tokens, lines])).span()
        part = text[start:end]
        times = 150_000 // (len(part) + 2)
        grown = rng.choice(
            [
                part * times,
                f"{part}, " * times + part,
                f"{part} " * times,
                f"{part}+" * times + part,
                "[" * times + part + "]" * times,
                f'"{"o" * 150_000}"',
            ]
        )
        yield (text[:start] + grown + text[end:]).encode()
