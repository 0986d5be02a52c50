"""The built-in prompts. The seed picks their subjects.

No prompt has a run of whitespace before a digit, on which sound tokenizers for one model are known to differ.
"""

from random import Random

from gencheck.records.message import Message

_PEOPLE = ("lighthouse keeper", "beekeeper", "night nurse", "retired pilot", "young baker", "ferry captain", "tailor")
_THINGS = ("brass key", "torn map", "sealed letter", "stopped clock", "blue umbrella", "wooden flute", "silver coin")
PLACES = ("Lisbon", "Kyoto", "Nairobi", "Oslo", "Lima", "Hanoi", "Cairo", "Dublin", "Quebec", "Perth")
_SUBJECTS = ("tides", "vaccines", "bridges", "volcanoes", "compilers", "glaciers", "batteries", "interest rates")
_TASKS = (
    "merges two sorted lists",
    "counts the vowels in a string",
    "finds the longest word in a file",
    "checks whether brackets are balanced",
    "removes duplicates from a list",
)
_FUNCTIONS = ("parse_header(line)", "moving_average(values, width)", "load_settings(path)", "split_words(text)")
_FOREIGN = (
    "Переведи на английский и объясни: «Утро вечера мудренее».",
    "请用英文解释这句话：“千里之行，始于足下。”",
    "次の言葉を英語で説明してください：「七転び八起き」",
    "Τι σημαίνει η λέξη «φιλοξενία»; Explain it in English.",
)
_SENTENCES = (
    "The quick brown fox jumps over the lazy dog.",
    "The old ferry leaves the harbour at dawn.",
    "A green kite is flying above the hill.",
    "My sister keeps her bicycle in the shed.",
)
_CAPITALS = (("Spain", "Madrid"), ("Italy", "Rome"), ("Japan", "Tokyo"), ("Germany", "Berlin"), ("Egypt", "Cairo"))
NOUNS = tuple(
    "apple tiger river candle window garden pencil mountain bottle rabbit winter castle doctor engine forest guitar "  # noqa: SIM905
    "hammer island jacket kitchen ladder market needle orange pillow queen rocket spider table uncle valley wagon "
    "yellow zebra anchor basket circle dragon eagle feather".split()
)


def _chat(*turns: str, system: str | None = None) -> list[Message]:
    messages = [Message(role=("user", "assistant")[index % 2], content=text) for index, text in enumerate(turns)]
    return [Message(role="system", content=system), *messages] if system else messages


def open_chats(random: Random) -> dict[str, list[Message]]:
    """Questions with many good answers, since close calls are what show a fault."""
    pick = random.choice
    return {
        "story": _chat(f"Write a short story about a {pick(_PEOPLE)} who finds a {pick(_THINGS)}."),
        "explanation": _chat(f"Explain to a curious child how {pick(_SUBJECTS)} work."),
        "code": _chat(f"Describe, then write, a Python function that {pick(_TASKS)}."),
        "digits": _chat(
            f"A shop sold {random.randint(112, 989)} lamps in {random.randint(1990, 2024)} "
            f"at ${random.randint(11, 97)}.50 each. What should its owner think about next?"
        ),
        "scripts": _chat(pick(_FOREIGN)),
        "turns": _chat(
            f"I am moving to {pick(PLACES)} in spring.", "That sounds exciting! How can I help?", "What should I pack?"
        ),
        "system": _chat(f"Tell me about your day in {pick(PLACES)}.", system=f"You are a cheerful {pick(_PEOPLE)}."),
        "letter": _chat(f"Write a warm note to a {pick(_PEOPLE)} who lent me a {pick(_THINGS)}."),
        "opinion": _chat(f"Who are you, and what do you find surprising about {pick(_SUBJECTS)}?"),
    }


def closed_chats(random: Random) -> dict[str, tuple[list[Message], str]]:
    """Questions whose answer clearly ends, each with that answer."""
    sentence, other = random.sample(_SENTENCES, 2)
    *examples, (country, city) = random.sample(_CAPITALS, 3)
    shots = [text for c, capital in examples for text in (f"Capital of {c}?", f"It is {capital}.")]
    again = f"Say this and nothing else: {other}"
    return {
        "thrice": (_chat(f"Repeat this sentence three times: {sentence}"), " ".join([sentence] * 3)),
        "pattern": (_chat(*shots, f"Capital of {country}?"), f"It is {city}."),
        "again": (_chat(again, other, again), other),
    }


def open_texts(random: Random) -> dict[str, str]:
    pick = random.choice
    return {
        "tale": f"The {pick(_PEOPLE)} had never seen a {pick(_THINGS)} like it before, and",
        "source": f'import os\n\n\ndef {pick(_FUNCTIONS)}:\n    """',
        "edges": f"  Notes on {pick(_SUBJECTS)}:\n\n\t- The first thing to know is that",
        "figures": f"In {random.randint(1820, 1980)}, {pick(PLACES)} had {random.randint(11, 98)},400 people. "
        "Its mayor",
        "news": f"{pick(PLACES).upper()} (Tuesday) — Officials said that the new rules on {pick(_SUBJECTS)}",
        "diary": f"Dear diary,\nToday I met a {pick(_PEOPLE)} from {pick(PLACES)}. She told me",
        "essay": f"Most people misunderstand {pick(_SUBJECTS)}. The reason",
        "quote": f'The sign in {pick(PLACES)} read "Добро пожаловать, 欢迎", which the {pick(_PEOPLE)}',
        "dialogue": f'"Where did you get that {pick(_THINGS)}?" asked the {pick(_PEOPLE)}.\n"Well,',
        "review": f"I bought this {pick(_THINGS)} last month, and honestly",
        "recipe": f"To make the soup that they serve in {pick(PLACES)}, start by",
        "answer": f"Q: Why do {pick(_SUBJECTS)} matter?\nA:",
    }


def headed_texts(random: Random, count: int) -> list[tuple[str, str]]:
    """Each with a heading of its own. Prompts that open alike share their rounding, and would count as one."""
    firsts, texts = random.sample((*NOUNS, *PLACES, *_SUBJECTS), count), list[str]()
    while len(texts) < count:
        texts += [text for name, text in open_texts(random).items() if name != "answer"]  # That often stays empty.
    headings = (f"{first.capitalize()} and {random.choice(NOUNS)}" for first in firsts)
    return list(zip(headings, texts, strict=False))


def closed_texts(random: Random) -> dict[str, str]:
    """Documents about to end, for a base model."""
    year = random.randint(2008, 2019)
    return {
        "copyright": f"Police in {random.choice(PLACES)} gave no more details.\n\nCopyright {year} by the publisher. "
        "All rights reserved. This material may not be published, broadcast, rewritten or",
        "program": 'def main():\n    print("done")\n\n\nif __name__ == "__main__":\n    main',
    }


def numbered_list(random: Random, count: int) -> list[str]:
    """Lines that can only be continued by looking back at them."""
    return [f"{place}. {noun}" for place, noun in enumerate(random.sample(NOUNS, count), 1)]


def filler(random: Random) -> str:
    pick = random.choice
    return pick(
        (
            f"A {pick(_PEOPLE)} in {pick(PLACES)} once wrote about {pick(_SUBJECTS)}.",
            f"Nobody in {pick(PLACES)} could say who had left the {pick(_THINGS)} there.",
            f"Later that year the {pick(_PEOPLE)} traded a {pick(_THINGS)} for a {pick(_THINGS)}.",
            f"The talk turned to {pick(_SUBJECTS)}, and then to the weather in {pick(PLACES)}.",
        )
    )
