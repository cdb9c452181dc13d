"""The environment of calculator.yml. The model is asked for a sum, and has a calculator to ask in its turn."""

import itertools
import random
import re

PROBLEMS = list(itertools.product(range(5), range(5, 10)))
HELD_OUT = PROBLEMS[1::6]  # The model cannot have learnt these sums by heart.
SPLITS = {"eval": HELD_OUT, "train": [problem for problem in PROBLEMS if problem not in HELD_OUT]}


class Calculator:
    """An episode of two turns. Half of the reward is for typing the question, and half for then giving the result."""

    def reset(self, seed: int, split: str) -> str:
        self.question = "{}+{}".format(*random.Random(seed).choice(SPLITS[split]))
        self.display = ""
        return self.question

    def step(self, text: str) -> tuple[str, float, bool]:
        if self.display:
            return "", likeness(text, self.display if self.has_asked_right else "???", "=") / 2, True
        self.has_asked_right = text == self.question
        typed = re.match(r"([0-9])\+([0-9])", text)  # The model's text is parsed, and never run.
        self.display = f"={int(typed[1]) + int(typed[2]):02d}" if typed else "=??"
        return self.display, likeness(text, self.question, "+") / 2, False


def likeness(text: str, wanted: str, sign: str) -> float:
    """Gives 1 for the right text. A random model seldom hits that, so any digit and the sign earn half."""
    pairs = zip(text, wanted, strict=False)
    return sum(1 if key == right else 0.5 for key, right in pairs if key in f"0123456789{sign}") / len(wanted)
