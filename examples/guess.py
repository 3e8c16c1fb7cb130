"""A game with user turns: the model guesses a number, and hears whether it is higher or lower."""

import random
import re
from typing import Any


class GuessingGame:
    """It makes its own problems and gives its own reward, so a config needs no data or rewards."""

    def reset(self, **row: Any) -> str:
        self._secret = random.randint(1, 5)
        self._guesses: list[int | None] = []
        return "I am thinking of a number from 1 to 5. Guess it. Write only your guess."

    def respond(self, messages: list[dict[str, Any]]) -> str | None:
        number = re.search(r"\b[1-5]\b", messages[-1]["content"])
        guess = int(number[0]) if number else None
        self._guesses.append(guess)
        if guess is None:
            return "Write a number from 1 to 5."
        if guess == self._secret:
            return None
        return f"No, it is {'higher' if self._secret > guess else 'lower'}. Guess again."

    def get_reward(self) -> float:
        """1 for finding the number, and a little for each different guess on the way."""
        return 1.0 if self._secret in self._guesses else 0.1 * len({*self._guesses} - {None})
