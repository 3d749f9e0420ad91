class Calculator:
    """A tool class as TRL takes it. Public methods are tools, described by their docstrings."""

    def reset(self, answer, **row):
        self._answer = int(answer)
        self._submitted = None

    def multiply(self, a: int, b: int) -> int:
        """Multiplies two whole numbers.

        Args:
            a: The first factor.
            b: The second factor.
        """
        return int(a) * int(b)

    def add(self, a: int, b: int) -> int:
        """Adds two whole numbers.

        Args:
            a: The first term.
            b: The second term.
        """
        return int(a) + int(b)

    def submit(self, result: int) -> str:
        """Hands in the final result. Only the first one counts.

        Args:
            result: The value of the whole expression.
        """
        if self._submitted is None:
            self._submitted = int(result)
        return "Received."

    def get_reward(self):
        return float(self._submitted == self._answer)
